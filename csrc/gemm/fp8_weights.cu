// A few rows of 16-bit input times 8-bit weights, which are read once and decoded in registers.
//
// A CTA owns 16 weight rows, the A operand of mma.sync; tokens are B. Its warps take steps of 64 k in turn
// and meet in shared memory. In a step, lane (g, t) holds 16 consecutive k of rows g and g + 8, and the same
// k of token g. That is not the MMA's order of k, but both operands agree on it.
#include "gemm/fp8_weights.h"

#include "common/decode.cuh"
#include "common/launch.cuh"
#include "ptx/memory.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kWarps = 8, kRows = 16, kTileTokens = 8, kStepK = Fp8Problem::kStepK;
constexpr int kStepsInFlight = 4;  // 32 KB a CTA, which about covers the latency of memory

// Two of a word's four codes. Moved to the lowest exponent bits, a code is its value times 2^(7 - bias).
template <Dtype kDtype>
__device__ __forceinline__ uint32_t decode_pair(uint32_t codes, int pair) {
  using P = Pair<kDtype>;
  constexpr int kShift = P::kMantissa - 3;
  const uint32_t sign_extended = ptx::prmt(codes, 0, pair ? 0xB3A2 : 0x9180);
  const uint32_t tiny = sign_extended << kShift & (0x8000u | 0x7F << kShift) * 0x10001u;
  return P::mul(tiny, P::power_of_two(P::kBias - 7));
}

template <Dtype kDtype, int kTiles>
__global__ void __launch_bounds__(32 * kWarps) fp8_weights_kernel(Fp8Problem problem) {
  const Fp8Weights& weights = problem.weights;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x * kRows;
  const int rows[2] = {min(first_row + g, weights.n - 1), min(first_row + g + 8, weights.n - 1)};
  float sums[kTiles][4] = {};

  for (int first = warp * kStepK; first < weights.k; first += kStepsInFlight * kWarps * kStepK) {
    uint4 codes[kStepsInFlight][2];
    float scales[kStepsInFlight][2];
#pragma unroll
    for (int step = 0; step < kStepsInFlight; ++step) {
      const int k = min(first + step * kWarps * kStepK, weights.k - kStepK);
      for (int half = 0; half < 2; ++half) {
        codes[step][half] =
            ptx::ld_global_streaming_v4(weights.codes + int64_t{rows[half]} * weights.k + k + 16 * t);
        scales[step][half] = weights.scale(rows[half], k);
      }
    }
#pragma unroll
    for (int step = 0; step < kStepsInFlight; ++step) {
      const int k = first + step * kWarps * kStepK;
      const auto* low = reinterpret_cast<const uint32_t*>(&codes[step][0]);
      const auto* high = reinterpret_cast<const uint32_t*>(&codes[step][1]);
      uint4 a[4];
      for (int i = 0; i < 4; ++i) {
        a[i] = {decode_pair<kDtype>(low[i], 0), decode_pair<kDtype>(high[i], 0),
                decode_pair<kDtype>(low[i], 1), decode_pair<kDtype>(high[i], 1)};
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int token = tile * kTileTokens + g;
        const auto* x = static_cast<const uint16_t*>(problem.x) + int64_t{token} * weights.k + k + 16 * t;
        float partial[4] = {};
        for (int i = 0; i < 2; ++i) {
          const uint4 b = ptx::ld_global_v4(x + 8 * i, token < problem.m && k < weights.k);
          ptx::mma_m16n8k16<kDtype>(partial, a[2 * i], b.x, b.y);
          ptx::mma_m16n8k16<kDtype>(partial, a[2 * i + 1], b.z, b.w);
        }
        for (int i = 0; i < 4; ++i) sums[tile][i] += partial[i] * scales[step][i / 2];
      }
    }
  }

  __shared__ float shares[kWarps][kTiles * kTileTokens][kRows];
  for (int tile = 0; tile < kTiles; ++tile) {
    for (int i = 0; i < 4; ++i)
      shares[warp][tile * kTileTokens + 2 * t + i % 2][g + i / 2 * 8] = sums[tile][i];
  }
  __syncthreads();
  for (int at = threadIdx.x; at < problem.m * kRows; at += blockDim.x) {
    const int token = at / kRows, row = first_row + at % kRows;
    if (row >= weights.n) continue;
    float sum = problem.bias ? load_as_float(problem.bias, kDtype, row) : 0;
    for (int from = 0; from < kWarps; ++from) sum += shares[from][token][at % kRows];
    store_float(problem.out, kDtype, int64_t{token} * weights.n + row, sum);
  }
}

}  // namespace

void run_fp8_weights(const Fp8Problem& problem, void* stream) {
  const Launch how{
      .grid = dim3(ceil_div(problem.weights.n, kRows)), .threads = 32 * kWarps, .stream = stream};
  const int tiles = std::bit_ceil(unsigned(ceil_div(problem.m, kTileTokens)));
  select_dtype(problem.dtype, [&](auto dtype) {
    select<1, 2, Fp8Problem::kMaxRows / kTileTokens>(
        tiles, [&](auto count) { launch<fp8_weights_kernel<dtype.value, count.value>>(how, problem); });
  });
}

}  // namespace tcgen::cuda
