// The tiles that a CTA of Hopper's GEMM walks, and how its consumers learn of each.
#pragma once

#include "common/epilogue.cuh"
#include "gemm/wgmma_loop.cuh"

namespace tcgen::cuda::hopper {

inline constexpr int kBriefingThreads = 64;

struct Work {
  int first_row;
  Range tokens, k_tiles;
  int expert;
  int slot;  // in Params::parts, or negative for a whole tile
};

// A CTA's place in its cluster, and the work that it walks: whole tiles, then parts of the rest.
struct Walk {
  int pair_rank, k_part;
  int item, clusters;

  __device__ explicit Walk(const Params& p) {
    const unsigned rank = ptx::cluster_ctarank();
    pair_rank = rank & (p.multicast - 1);
    k_part = rank >> (p.multicast - 1);
    item = __clusterIdx().x;
    clusters = __clusterGridDimInClusters().x;
  }

  __device__ Work work(const Params& p) const {
    const int slot = item - p.parts.first_tile, part = slot < 0 ? 0 : p.cut_tiles.divide(slot);
    const TileIndex index = p.order[item - part * p.parts.tiles];
    const auto [tokens, expert] = find_token_tile(p.problem, index.token, p.tokens);
    const Range k_tiles = slot < 0 ? share(p.problem.weights.k_tiles, k_part, p.split_k)
                                   : share(p.problem.weights.k_tiles, part, p.parts.count);
    return {(index.row * p.multicast + pair_rank) * p.rows, tokens, k_tiles, expert, slot};
  }

  // For a whole warp. A grouped problem's surplus tiles come last.
  __device__ bool next(const Params& p, Work& next_work) {
    __syncwarp();
    return (item += clusters) < p.items && (next_work = work(p)).tokens.size() > 0;
  }
};

// What the consumers need to know of a tile, in shared memory. The briefing warps stay a tile ahead, so the
// consumers hold none of it in registers and never wait for global memory.
struct Brief {
  Work* work;  // one without tokens is the last
  uint8_t* top_scales;
  // Only the epilogue needs these, which may come from the previous kernel. They have a barrier of their own.
  RowTerms* terms;
  float* input_scales;

  __device__ Brief(const Params& p, uint8_t* memory, const Ring& briefs) {
    uint8_t* base = memory + p.smem.briefs + briefs.stage() * p.smem.brief_bytes;
    work = reinterpret_cast<Work*>(base), terms = reinterpret_cast<RowTerms*>(base + 32);
    top_scales = base + p.smem.brief_tops,
    input_scales = reinterpret_cast<float*>(base + p.smem.brief_scales);
  }
};
static_assert(sizeof(Work) <= 32);

__device__ __forceinline__ uint32_t epilogue_barrier(const Ring& briefs) {
  return briefs.full_barrier() + WgmmaSmem::kBriefs * Ring::kBytesPerStage;
}

template <class C>
__device__ __forceinline__ void write_briefs(const Params& p, Walk walk, Work work, uint8_t* memory,
                                             Ring briefs) {
  const Problem& problem = p.problem;
  const int thread = threadIdx.x % kBriefingThreads;
  if (!p.weights_ready) ptx::griddepcontrol_wait();
  do {
    PendingRow rows[C::kMaxConsumers];
    constexpr int kScales = ceil_div(C::kTokens, kBriefingThreads);
    float scales[kScales];
    const auto row = [&](int i) {
      return stored_row(problem, work.first_row + min(thread + 64 * i, p.rows - 1));
    };
#pragma unroll
    for (int i = 0; i < C::kMaxConsumers; ++i) rows[i].info = row_info(problem.weights, work.expert, row(i));
    briefs.wait_empty();
    const Brief brief(p, memory, briefs);
    if (thread == 0) *brief.work = work;
#pragma unroll
    for (int i = 0; C::Decoder::kNeedsTopScale && i < C::kMaxConsumers && 64 * i < p.rows; ++i)
      brief.top_scales[thread + 64 * i] = rows[i].info.top_scale;
    ptx::mbarrier_arrive(briefs.full_barrier());

    ptx::griddepcontrol_wait();
#pragma unroll
    for (int i = 0; i < C::kMaxConsumers; ++i) rows[i].bias = bias_bits(problem, work.expert, row(i));
#pragma unroll
    for (int i = 0; C::kFp8 && i < kScales; ++i)
      scales[i] = p.input_scales[min(work.tokens.begin + thread + 64 * i, problem.m - 1)];
#pragma unroll
    for (int i = 0; i < C::kMaxConsumers && 64 * i < p.rows; ++i)
      brief.terms[thread + 64 * i] = rows[i].template terms<typename C::Decoder>(problem.dtype);
#pragma unroll
    for (int i = 0; C::kFp8 && i < kScales; ++i) {
      if (thread + 64 * i < p.tokens) brief.input_scales[thread + 64 * i] = scales[i];
    }
    ptx::mbarrier_arrive(epilogue_barrier(briefs));
    briefs.advance();
  } while (walk.next(p, work));
  if (!p.tma_store) return;
  briefs.wait_empty();
  if (thread == 0) Brief(p, memory, briefs).work->tokens = {};
  ptx::mbarrier_arrive(briefs.full_barrier());
}

}  // namespace tcgen::cuda::hopper
