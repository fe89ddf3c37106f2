// The weight-only GEMM for a few tokens, on mma.sync (sm_75 and later). It is bound by memory and latency.
//
// Weights are the 16-row operand and tokens the 8-column one. A CTA owns 16, 32 or 64 weight rows and its
// warps take turns at the k tiles, so nothing is reduced across CTAs and the main loop has no barrier and no
// shared memory: each lane loads a 16-byte chunk of a row and the 32 inputs that meet it straight into
// registers.
//
// From sm_90 on the kernel starts while its predecessor still runs and pulls its weights into L2, so memory
// stays busy across the gap between two layers.
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "gemm/kernels.h"

namespace tcgen::cuda {
namespace {

constexpr int kMaxThreads = 512;

template <Dtype kDtype, Format kFormat, int kRows, int kTokens>
__global__ void __launch_bounds__(kMaxThreads, kRows* kTokens <= 256 ? 2 : 1)
    skinny_kernel(const Problem problem, const int tiles_ahead, const int knob) {
  using Decoder = Decoder16<kDtype, kFormat>;
  constexpr int kStrips = kRows / 16, kGroups = ceil_div(kRows, kGroupRows), kTokenBlocks = kTokens / 8;
  constexpr int kTileBytes = tile_bytes(kFormat);
  extern __shared__ __align__(16) uint8_t smem[];

  const Weights& weights = problem.weights;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warps = blockDim.x / 32;
  const int lane = threadIdx.x % 32, chunk = lane % 4;
  const int first_row = blockIdx.x * kRows, row = first_row % kGroupRows + lane / 4;
  if (knob & 1) ptx::griddepcontrol_launch_dependents();
  const auto [tokens, expert] = find_token_tile(problem, blockIdx.y, kTokens);
  if (tokens.size() == 0) return;

  const uint8_t* tiles[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    tiles[group] = group_tiles(weights, expert, first_row / kGroupRows + group, kTileBytes);
  }
  const auto prefetch = [&](Range k_tiles) {
    // Two CTAs of 16 rows share a group, and each fetches half of it.
    const int bytes = k_tiles.size() * (kStrips == 1 ? kTileBytes / 2 : kTileBytes);
    const int64_t offset = int64_t(k_tiles.begin) * kTileBytes + (kStrips == 1 ? blockIdx.x % 2 * bytes : 0);
#pragma unroll
    for (const uint8_t* group : tiles) ptx::prefetch_l2(group + offset, bytes);
  };
  if (lane == 0) {
    const Range first{warp * tiles_ahead, min(weights.k_tiles, (warp + 1) * tiles_ahead)};
    if (first.size() > 0) prefetch(first);
    if (warp == 0 && !problem.offsets)
      ptx::prefetch_l2(weights.rows + first_row, min(kRows, kGroupRows) * sizeof(RowInfo));
  }
  ptx::griddepcontrol_wait();
  if (!(knob & 1)) ptx::griddepcontrol_launch_dependents();

  PendingRow pending;
  if (threadIdx.x < kRows) pending = PendingRow(problem, expert, first_row + threadIdx.x);
  Decoder decoders[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const int low = first_row + 16 * strip + lane / 4;
    decoders[strip] = Decoder(row_info(weights, expert, low), row_info(weights, expert, low + 8));
  }
  const auto* x =
      static_cast<const uint16_t*>(problem.x) + (tokens.begin + lane / 4) * problem.x_stride + 32 * chunk;

  float sums[kStrips][kTokenBlocks][4] = {};
#pragma unroll 1
  for (int k_tile = warp; k_tile < weights.k_tiles; k_tile += warps) {
    uint4 codes[kStrips][2];
    uint2 scale_words[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const uint8_t* tile = tiles[strip / 2] + int64_t(k_tile) * kTileBytes;
      const uint8_t* low = tile + chunk_offset(row, chunk) + strip % 2 * 16 * kRowBytes;
      codes[strip][0] = ptx::ld_global_streaming_v4(low);
      codes[strip][1] = ptx::ld_global_streaming_v4(low + 8 * kRowBytes);
      const uint8_t* scales = tile + chunk_scale_offset(kFormat, row, chunk);
      if constexpr (kStrips == 1) {
        scale_words[0] = ptx::ld_global_streaming_v2(scales);
      } else if (strip % 2 == 0) {
        const uint4 words = ptx::ld_global_streaming_v4(scales);
        scale_words[strip] = {words.x, words.y}, scale_words[strip + 1] = {words.z, words.w};
      }
    }
    uint4 inputs[kTokenBlocks][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block) {
        const int k = k_tile * kTileK + 8 * i;
        const bool valid = 8 * block + lane / 4 < tokens.size() && k + 32 * chunk < problem.k;
        inputs[block][i] = ptx::ld_global_v4(x + 8 * block * problem.x_stride + k, valid);
      }
    }
    const int ahead = k_tile + warps * tiles_ahead;
    if (lane == 0 && ahead < weights.k_tiles && tiles_ahead && !(knob & 2)) prefetch({ahead, ahead + 1});

#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        uint4 fragments[4];
        decoders[strip].block(codes[strip][0], codes[strip][1], scale_words[strip], chunk, half, fragments);
#pragma unroll
        for (int block = 0; block < kTokenBlocks; ++block) {
          mma_block<kDtype>(sums[strip][block], fragments, inputs[block][2 * half],
                            inputs[block][2 * half + 1]);
        }
      }
    }
  }

  const SumTile sum_tile(smem, kRows);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      sum_tile.set_fragment(warp * kTokens + 8 * block, 16 * strip, sums[strip][block]);
    }
  }
  if (threadIdx.x < kRows) sum_tile.set_terms(threadIdx.x, pending.terms<Decoder>(kDtype));
  __syncthreads();
  sum_tile.store(problem, tokens, first_row, nullptr, blockDim.x, 0, 1, [&](const float* part) {
    float4 total{};
#pragma unroll 4
    for (int i = 0; i < warps; ++i)
      total += *reinterpret_cast<const float4*>(part + i * kTokens * sum_tile_pitch(kRows));
    return total;
  });
}

}  // namespace

void run_skinny(const Call& call) {
  const auto& [card, plan, problem, scratch, stream] = call;
  const Launch how{.grid = dim3(ceil_div(problem.weights.n, plan.rows),
                                count_token_tiles(problem.m, problem.experts, plan.tokens)),
                   .threads = 32 * plan.split_k,
                   .smem_bytes = sum_tile_bytes(plan.rows, plan.tokens, plan.split_k),
                   .overlap = call.overlap(),
                   .stream = stream};
  const int knob = getenv("KNOB") ? atoi(getenv("KNOB")) : 0;
  select_dtype(problem.dtype, [&](auto dtype) {
    select_format(problem.weights.format, [&](auto format) {
      select<16, 32, 64>(plan.rows, [&](auto rows) {
        select<8, 16>(plan.tokens, [&](auto tokens) {
          launch<skinny_kernel<dtype(), format(), rows(), tokens()>>(how, problem, plan.stages, knob);
        });
      });
    });
  });
}

}  // namespace tcgen::cuda
