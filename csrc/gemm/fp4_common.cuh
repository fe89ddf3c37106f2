// What the FP4 x FP4 kernels of both Blackwell families share: their jobs, split K, and the way out.
#pragma once

#include "common/epilogue.cuh"
#include "gemm/fp4_tiling.h"
#include "gemm/kernels.h"

namespace tcgen {

struct Fp4Problem : Problem {
  Fp4Tiling tiling;
  int stages;
  uint8_t* codes;
  uint8_t* scales;
  float* token_scales;
  TokenTile* token_tiles;
  int* counters;
  float4* partials;
};

inline Fp4Problem fp4_problem(const cuda::Call& call) {
  const Problem& problem = call.problem;
  const Plan& plan = call.plan;
  const Fp4Tiling tiling =
      fp4_tiling(problem.weights.format, problem.m, problem.weights.n, problem.weights.k_tiles,
                 problem.experts, plan.multicast * plan.rows, plan.tokens, plan.split_k);
  auto* base = static_cast<uint8_t*>(call.scratch);
  return {problem,
          tiling,
          plan.stages,
          base,
          base + tiling.scales_at(),
          reinterpret_cast<float*>(base + tiling.token_scales_at()),
          reinterpret_cast<TokenTile*>(base + tiling.token_tiles_at()),
          reinterpret_cast<int*>(base + tiling.counters_at()),
          reinterpret_cast<float4*>(base + tiling.partials_at())};
}

// One part of the K of one tile.
struct Fp4Job : TokenTile {
  int tile, part, first_row, token_tile;
  Range k_steps;
};

__device__ __forceinline__ Fp4Job find_job(const Fp4Problem& p, unsigned index, int step_k_tiles) {
  const Fp4Tiling& tiling = p.tiling;
  const int tile = index / tiling.split_k, part = index % tiling.split_k;
  const TileIndex at = tiling.order[tile];
  const int first_token = at.token * tiling.tokens;
  const TokenTile dense{{first_token, min(p.m, first_token + tiling.tokens)}, 0};
  return {p.offsets ? p.token_tiles[at.token] : dense,
          tile,
          part,
          at.row * tiling.rows,
          at.token,
          share(ceil_div(tiling.k_tiles, step_k_tiles), part, tiling.split_k)};
}

// Calls work(job) for each job of this CTA, or pair of CTAs.
template <int kCtas, int kStepKTiles, class Work>
__device__ __forceinline__ void for_each_job(const Fp4Problem& p, Work work) {
#pragma unroll 1
  for (unsigned index = blockIdx.x / kCtas; index < p.tiling.jobs(); index += gridDim.x / kCtas) {
    const Fp4Job job = find_job(p, index, kStepKTiles);
    if (job.tokens.size()) work(job);
  }
}

// Starts the first job's weights on their way to L2 while the input is still being rounded. For a whole warp.
template <int kCtas, int kStepKTiles>
__device__ __forceinline__ void prefetch_weights(const Fp4Problem& p) {
  constexpr int kTiles = 16;  // about a microsecond of a card's bandwidth: a guess
  if (p.offsets) return;
  const Fp4Job job = find_job(p, blockIdx.x / kCtas, kStepKTiles);
  const int groups = p.tiling.rows / kCtas / kGroupRows, lane = threadIdx.x % 32;
  const int first = job.k_steps.begin * kStepKTiles, bytes = tile_bytes(p.weights.format);
  const int count = min(min(kTiles, job.k_steps.size() * kStepKTiles), p.weights.k_tiles - first);
  const int group =
      stored_row<kGroupRows>(p, job.first_row + (blockIdx.x % kCtas * groups + lane) * kGroupRows) /
      kGroupRows;
  if (lane < groups)
    ptx::prefetch_l2(group_tiles(p.weights, 0, group, bytes) + int64_t(first) * bytes, count * bytes);
}

// Split K for the first kThreads threads of a CTA. Every part is saved; the CTA that saves the last one adds
// them in their order, so the result does not depend on who that is, and nobody waits for another CTA.
template <int kThreads>
class PartialSums {
 public:
  __device__ PartialSums(const Fp4Problem& p, const Fp4Job& job)
      : parts_(p.tiling.split_k),
        part_(job.part),
        stride_(p.tiling.rows * p.tiling.tokens / 4),
        sums_(p.partials + int64_t(job.tile) * parts_ * stride_ + threadIdx.x),
        counter_(p.counters + job.tile) {}

  // `first` counts the vectors that this thread has before these.
  template <int kCount>
  __device__ void save(int first, const float4 (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) __stcg(sums_ + part_ * stride_ + (first + i) * kThreads, values[i]);
  }

  __device__ bool is_last(int barrier) const {
    __threadfence();
    ptx::bar_sync(barrier, kThreads);
    const bool last = threadIdx.x == 0 && atomicAdd(counter_, 1) == parts_ - 1;
    __threadfence();
    return ptx::bar_red_or(barrier, kThreads, last);
  }

  template <int kCount>
  __device__ void add_up(int first, float4 (&values)[kCount]) const {
#pragma unroll
    for (float4& value : values) value = {};
#pragma unroll 2
    for (int part = 0; part < parts_; ++part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float4 v = __ldcg(sums_ + part * stride_ + (first + i) * kThreads);
        values[i].x += v.x, values[i].y += v.y, values[i].z += v.z, values[i].w += v.w;
      }
    }
  }

 private:
  int parts_, part_, stride_;
  float4* sums_;
  int* counter_;
};

// The tensor cores apply the block scales themselves, which leaves the tensor scale as a row's factor.
struct ScaledInHardware {
  static __device__ float factor(RowInfo info) { return info.multiplier(); }
};

}  // namespace tcgen
