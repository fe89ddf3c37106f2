// Rounds a GEMM's input to E4M3 under one scale per row, in the order of k that Decoder8 produces.
//
// A CTA takes one row and a thread 16 inputs at a time. A thread's first kHeld pieces wait in registers while
// the row's maximum is found, so that rows of up to 32768 inputs are read once.
#include "common/decode.cuh"
#include "common/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/sizes.h"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kHeld = 2;
// Keeps the gain finite for a row of zeros.
[[maybe_unused]] constexpr float kMinInputAmax = 0x1p-116f;

struct Piece {
  uint32_t pairs[8];
};

template <Dtype kDtype>
__device__ __forceinline__ float widen(uint32_t pair, int half) {
  return half ? __high2float(Pair<kDtype>::vector(pair)) : __low2float(Pair<kDtype>::vector(pair));
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxThreads)
    fp8_input_kernel(const Problem problem, uint8_t* rounded, float* scales) {
#if __CUDA_ARCH__ >= 890
  __shared__ uint32_t warp_maxima[kMaxThreads / 32];
  const auto* x = static_cast<const uint16_t*>(problem.x) + blockIdx.x * problem.x_stride;
  const int pieces = problem.weights.k_tiles * (kTileK / 16);
  rounded += int64_t(blockIdx.x) * pieces * 16;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  const auto load = [&](int piece) {
    const uint4 a = ptx::ld_global_v4(x + 16 * piece, 16 * piece < problem.k);
    const uint4 b = ptx::ld_global_v4(x + 16 * piece + 8, 16 * piece + 8 < problem.k);
    return Piece{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  };
  Piece held[kHeld];
  const auto for_each_piece = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) use(threadIdx.x + i * blockDim.x, held[i]);
    for (int piece = threadIdx.x + kHeld * blockDim.x; piece < pieces; piece += blockDim.x)
      use(piece, load(piece));
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = load(threadIdx.x + i * blockDim.x);

  // Magnitudes order as integers do, with NaN on top: it reaches the scale and so the whole output row.
  uint32_t top = 0;
  for_each_piece([&](int, const Piece& piece) {
#pragma unroll
    for (uint32_t pair : piece.pairs) top = __vmaxu2(top, pair & 0x7FFF7FFF);
  });
  top = __reduce_max_sync(~0u, max(top & 0xFFFF, top >> 16));
  const int lane = threadIdx.x % 32;
  if (lane == 0) warp_maxima[threadIdx.x / 32] = top;
  __syncthreads();
  top = __reduce_max_sync(~0u, lane < blockDim.x / 32 ? warp_maxima[lane] : 0);
  float amax = widen<kDtype>(top, 0);
  if (amax < kMinInputAmax) amax = kMinInputAmax;
  const float gain = kE4m3Max / amax;
  if (threadIdx.x == 0) scales[blockIdx.x] = amax * float(1.0 / kE4m3Max);

  for_each_piece([&](int index, const Piece& piece) {
    if (index >= pieces) return;
    const auto value = [&](int nibble) {
      return widen<kDtype>(piece.pairs[k_of_nibble(nibble) / 2], k_of_nibble(nibble) % 2) * gain;
    };
#pragma unroll
    for (int nibble = 0; nibble < 16; nibble += 4) {
      *reinterpret_cast<uint32_t*>(rounded + index / 8 * kTileK + fp8_position(index % 8, nibble)) =
          ptx::cvt_e4m3x4_f32(value(nibble), value(nibble + 1), value(nibble + 2), value(nibble + 3));
    }
  });
#endif
}

}  // namespace

Input prepare_input(const Call& call) {
  const Problem& problem = call.problem;
  if (info(call.plan.kernel).activation_bits == 16) {
    return {static_cast<const uint8_t*>(problem.x), int64_t(problem.k) * 2, problem.x_stride * 2, nullptr};
  }
  const int k_tiles = problem.weights.k_tiles;
  auto* rounded = static_cast<uint8_t*>(call.scratch);
  auto* scales = reinterpret_cast<float*>(rounded + fp8_scales_offset(problem.m, k_tiles));
  const int threads = std::min(kMaxThreads, round_up(k_tiles * (kTileK / 16) / kHeld, 32));
  select_dtype(problem.dtype, [&](auto dtype) {
    raise_smem_limit<fp8_input_kernel<dtype()>>();
    launch<fp8_input_kernel<dtype()>>(
        {.grid = dim3(problem.m), .threads = threads, .overlap = call.overlap(), .stream = call.stream},
        problem, rounded, scales);
  });
  return {rounded, k_tiles * kTileK, k_tiles * kTileK, scales};
}

}  // namespace tcgen::cuda
