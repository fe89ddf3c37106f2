// How the sums leave Hopper's GEMM: whole ones by TMA, and parts of K through an inbox.
#pragma once

#include "common/reduce.cuh"
#include "gemm/wgmma_tiles.cuh"
#include "ptx/tma.cuh"

namespace tcgen::cuda::hopper {

// After the barriers of the stages and of the briefs.
__device__ __forceinline__ uint32_t team_barrier(const Params& p, uint32_t smem, int strip) {
  return smem + p.smem.barriers + (p.stages + 2 * WgmmaSmem::kBriefs) * Ring::kBytesPerStage + 8 * strip;
}

// Stores a warpgroup's buffer where TMA cannot: if it is gated, or its last tokens are another tile's.
__device__ __forceinline__ void store_by_threads(const Problem& problem, Range tokens, int first_row,
                                                 uint32_t buffer, Dtype dtype) {
  const auto staged = [&](int token, int unit) {
    return ptx::ld_shared_v4(buffer + token * 128 + (unit ^ token % 8) * 16);
  };
  if (problem.gate) {
    const int token = threadIdx.x % 128 / 4, eight = threadIdx.x % 4, unit = eight / 2 * 4 + eight % 2;
    const uint4 outputs = gated(problem.gate, staged(token, unit), staged(token, unit + 2), dtype);
    if (token < tokens.size())
      store_outputs<true>(problem, tokens.begin + token, first_row / 2 + 8 * eight, outputs);
    return;
  }
#pragma unroll 1
  for (int token = threadIdx.x % 128 / 8; token < tokens.size(); token += 16)
    store_outputs<true>(problem, tokens.begin + token, first_row + threadIdx.x % 8 * 8,
                        staged(token, threadIdx.x % 8));
}

// The outputs of 16 tokens, as stmatrix takes them.
template <class C>
__device__ __forceinline__ uint4 narrow_blocks(const float (*sums)[4], RowTerms low, RowTerms high,
                                               const float* input_scales, int block, Dtype dtype) {
  uint32_t pairs[2][2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float2 scale =
        C::kFp8 ? reinterpret_cast<const float2*>(input_scales)[4 * (block + i) + threadIdx.x % 4]
                : float2{1, 1};
    pairs[i][0] = narrow_pair(low.apply(sums[i][0], scale.x), low.apply(sums[i][1], scale.y), dtype);
    pairs[i][1] = narrow_pair(high.apply(sums[i][2], scale.x), high.apply(sums[i][3], scale.y), dtype);
  }
  return {pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]};
}

// A warpgroup transposes its 64 rows through shared memory, a few tokens at a time, and TMA stores them.
template <class C, Dtype kDtype>
__device__ __forceinline__ void store_tile(const Params& p, const Work& work, const typename C::Sums& sums,
                                           RowTerms low, RowTerms high, const float* input_scales,
                                           uint32_t smem, int warp, int& turn) {
  constexpr int kBlocks = WgmmaSmem::kStoreTokens / 8, kRounds = C::kTokens / WgmmaSmem::kStoreTokens;
  const int lane = threadIdx.x % 32, warpgroup = warp / 4, row = work.first_row + 64 * warpgroup;
  const uint32_t lane_offset =
      (lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
  const bool leader = threadIdx.x % 128 == 0;
  const auto buffer = [&](int round) {
    return smem + p.smem.stores +
           (warpgroup * WgmmaSmem::kStoreBuffers + unsigned(turn + round) % WgmmaSmem::kStoreBuffers) *
               WgmmaSmem::kStoreBytes;
  };
  const auto tokens_from = [&](int round) {
    return Range{work.tokens.begin + round * WgmmaSmem::kStoreTokens, work.tokens.end};
  };
  const int rounds = ceil_div(work.tokens.size(), WgmmaSmem::kStoreTokens);
  const int by_tma = p.problem.gate                   ? 0
                     : work.tokens.end == p.problem.m ? rounds
                                                      : work.tokens.size() / WgmmaSmem::kStoreTokens;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (round > 0 && round >= rounds) break;
    uint4 outputs[kBlocks / 2];
#pragma unroll
    for (int i = 0, block = round * kBlocks; i < kBlocks / 2; ++i, block += 2)
      outputs[i] = narrow_blocks<C>(sums + block, low, high, input_scales, block, kDtype);
#pragma unroll
    for (int i = 0; i < kBlocks / 2; ++i)
      ptx::stmatrix_x4_trans(buffer(round) + i * 16 * 128 + lane_offset, outputs[i]);
    ptx::fence_proxy_async();
    // One barrier says both that this buffer is written and that the next one has been read.
    if (leader) ptx::cp_async_bulk_wait_group_read<WgmmaSmem::kStoreBuffers - 2>();
    ptx::bar_sync(2 + warpgroup, 128);
    if (leader) {
      const int token = tokens_from(round).begin;
      if (round < by_tma)
        p.problem.accumulate ? ptx::tma_reduce_add_2d(&p.output, row, token, buffer(round))
                             : ptx::tma_store_2d(&p.output, row, token, buffer(round));
      ptx::cp_async_bulk_commit_group();
    }
    // Threads take two buffers at a time, which halves the copies of this code.
    if (round % 2 == 1 && round + 1 < kRounds && round + 1 < rounds && by_tma == 0) {
#pragma unroll 1
      for (int past = round - 1; past <= round; ++past)
        store_by_threads(p.problem, tokens_from(past), row, buffer(past), kDtype);
    }
  }
#pragma unroll 1
  for (int past = max(by_tma, (rounds - 1) / 2 * 2); past < rounds; ++past)
    store_by_threads(p.problem, tokens_from(past), row, buffer(past), kDtype);
  turn += rounds;
}

// Adds up the parts of a tile's K, and stores the result. The inbox overlays the ring, so this ends the CTA's
// work.
template <class C>
__device__ __forceinline__ void reduce_tile(const Params& p, const Brief& brief, const typename C::Sums& sums,
                                            uint32_t smem, int strip, int way) {
  constexpr int kUnit = WgmmaSmem::kStoreTokens / 8;
  const int threads = 2 * p.rows * p.ways;
  if (p.split_k > 1 || p.multicast > 1) ptx::barrier_cluster_arrive_relaxed();
  const Walk walk(p);
  const Team team{
      strip, way, p.ways, walk.k_part, p.split_k, walk.pair_rank, p.multicast, team_barrier(p, smem, strip)};
  const Range tokens = brief.work->tokens;
  Reducer<true, C::kTokens / 8 / kUnit, kUnit> reducer(team, ceil_div(unsigned(tokens.size()), 8 * kUnit),
                                                       smem);
  p.split_k > 1 || p.multicast > 1 ? ptx::barrier_cluster_wait() : ptx::bar_sync(1, threads);
  const unsigned lane = threadIdx.x % 32;
  const RowTerms low = brief.terms[16 * strip + lane / 4], high = brief.terms[16 * strip + lane / 4 + 8];
  const int first_row = brief.work->first_row + 16 * strip + lane % 2 * 8;
  // The outputs are transposed where their parts lay, after which two lanes hold a token's 16.
  const auto place = [](unsigned token, unsigned half) {
    return ((token / 8 * 16 + half * 12) ^ token % 8) * 16;
  };
  const uint32_t written = place(lane / 16 * 8 + lane % 8, lane / 8 % 2), read = place(lane / 2, lane % 2);
  reducer.run(sums, threads, [&](int unit, const auto& totals) {
    const uint32_t buffer = reducer.spent();
    uint4 outputs[kUnit / 2];
#pragma unroll
    for (int i = 0; i < kUnit / 2; ++i)
      outputs[i] = narrow_blocks<C>(totals + 2 * i, low, high, brief.input_scales, kUnit * unit + 2 * i,
                                    C::kFp8 ? p.problem.dtype : C::kDtype);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kUnit / 2; ++i)
      ptx::stmatrix_x4_trans(buffer + i * kFragmentBytes + written, outputs[i]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kUnit / 2; ++i) outputs[i] = ptx::ld_shared_v4(buffer + i * kFragmentBytes + read);
    const int token = tokens.begin + 8 * kUnit * unit + lane / 2;
#pragma unroll
    for (int i = 0; i < kUnit / 2; ++i)
      if (token + 16 * i < tokens.end) store_outputs(p.problem, token + 16 * i, first_row, outputs[i]);
  });
}

}  // namespace tcgen::cuda::hopper
