// The weight-only GEMM for a few tokens, on mma.sync (sm_75 and later). It is bound by memory and latency.
//
// Weights are the 16-row operand and tokens the 8-column one. A CTA owns 16 or 32 weight rows and its warps
// take turns at the k tiles, so nothing is reduced across CTAs and the main loop has no barrier and no shared
// memory: each lane loads a 16-byte chunk of a row and the 32 inputs that meet it straight into registers.
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "gemm/kernels.h"

namespace tcgen::cuda {
namespace {

constexpr int kMaxThreads = 512;

// What a lane holds of one k tile.
template <Format kFormat, int kStrips, int kTokenBlocks>
struct Operands {
  uint4 codes[kStrips][2];
  uint2 scale_words[kStrips];
  uint4 inputs[kTokenBlocks][4];

  // The second strip's codes and scales lie `strip_steps` bytes after the first's.
  __device__ __forceinline__ void load_weights(const uint8_t* tile, int row, int chunk,
                                               StripSteps<int64_t> strip_steps) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const uint8_t* low = tile + chunk_offset(row, chunk) + strip * strip_steps.codes;
      codes[strip][0] = ptx::ld_global_streaming_v4(low);
      codes[strip][1] = ptx::ld_global_streaming_v4(low + 8 * kRowBytes);
      scale_words[strip] = ptx::ld_global_streaming_v2(tile + chunk_scale_offset(kFormat, row, chunk) +
                                                       strip * strip_steps.scales);
    }
  }

  __device__ __forceinline__ void load_inputs(const Problem& problem, Range tokens, int k) {
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      const int token = tokens.begin + 8 * block + threadIdx.x % 32 / 4;
      const auto* x = static_cast<const uint16_t*>(problem.x) + token * problem.x_stride + k;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        inputs[block][i] = ptx::ld_global_v4(x + 8 * i, token < tokens.end && k + 8 * i < problem.k);
    }
  }
};

template <Dtype kDtype, Format kFormat, int kRows, int kTokens, bool kGated>
__global__ void __launch_bounds__(kMaxThreads, 1)
    skinny_kernel(const Problem given, const bool weights_ready) {
  using Decoder = Decoder16<kDtype, kFormat>;
  constexpr int kStrips = kRows / 16, kTokenBlocks = kTokens / 8, kTileBytes = tile_bytes(kFormat);
  extern __shared__ __align__(16) uint8_t smem[];
  const Problem problem = specialized<kGated>(given);

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warps = blockDim.x / 32,
            k_tiles = problem.weights.k_tiles;
  const int first_row = blockIdx.x * kRows, stored = stored_row(problem, first_row),
            row = stored % kGroupRows + threadIdx.x % 32 / 4, chunk = threadIdx.x % 4;
  const auto [tokens, expert] = find_token_tile(problem, blockIdx.y, kTokens);
  if (tokens.size() == 0) return;
  const uint8_t* tiles = group_tiles(problem.weights, expert, stored / kGroupRows, kTileBytes);
  const StripSteps strip_steps(problem, int64_t(problem.weights.groups() / 2) * k_tiles * kTileBytes);

  // Dispatch gives every warp at least one k tile.
  Operands<kFormat, kStrips, kTokenBlocks> operands;
  if (!weights_ready) ptx::griddepcontrol_wait();
  operands.load_weights(tiles + warp * kTileBytes, row, chunk, strip_steps);
  LaneRows rows(problem, expert, first_row);
  Reducer<false, kTokenBlocks, kStrips> reducer({0, warp, warps}, kTokenBlocks, ptx::shared_address(smem));
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  operands.load_inputs(problem, tokens, warp * kTileK + 32 * chunk);
  rows.load_bias(problem, expert, first_row);
  Decoder decoders[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) decoders[strip] = rows.decoder<Decoder>(strip);

  float sums[kTokenBlocks * kStrips][4] = {};
  const auto multiply = [&](const auto& held) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int half = i / kStrips, strip = i % kStrips;
      uint4 fragments[4];
      Decoder::block(half_of(held.codes[strip][0], half), half_of(held.codes[strip][1], half),
                     decoders[strip].scales(held.scale_words[strip],
                                            scale_selector(chunk_scale_byte(kFormat, chunk, half))),
                     fragments);
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block) {
        mma_block<kDtype>(sums[block * kStrips + strip], fragments, held.inputs[block][2 * half],
                          held.inputs[block][2 * half + 1]);
      }
    }
  };
#pragma unroll 1
  for (int k_tile = warp + warps;; k_tile += warps) {
    multiply(operands);
    if (k_tile >= k_tiles) break;
    operands.load_weights(tiles + int64_t(k_tile) * kTileBytes, row, chunk, strip_steps);
    operands.load_inputs(problem, tokens, k_tile * kTileK + 32 * chunk);
  }

  const Output<kStrips> output(problem, tokens, first_row, rows.terms<Decoder>(kDtype), kDtype);
  reducer.run(sums, blockDim.x, [&](int block, const auto& totals) {
    output.write([&](auto store) { store(block, totals); });
  });
}

}  // namespace

void run_skinny(const Call& call) {
  const Plan& plan = call.plan;
  const Problem& problem = call.problem;
  const Launch how{.grid = dim3(ceil_div(problem.weights.n, plan.rows),
                                count_token_tiles(problem.m, problem.experts, plan.tokens)),
                   .threads = 32 * plan.ways,
                   .smem_bytes = inbox_bytes(plan.ways, plan.tokens / 8, plan.rows / 16, 1),
                   .overlap = call.overlap(),
                   .stream = call.stream};
  select_dtype(problem.dtype, [&](auto dtype) {
    select_format(problem.weights.format, [&](auto format) {
      select<16, 32>(plan.rows, [&](auto rows) {
        select<8, 16>(plan.tokens, [&](auto tokens) {
          select<false, true>(bool(problem.gate), [&](auto gated) {
            launch<skinny_kernel<dtype(), format(), rows(), tokens(), gated() && rows() == kGroupRows>>(
                how, problem, call.weights_ready);
          });
        });
      });
    });
  });
}

}  // namespace tcgen::cuda
