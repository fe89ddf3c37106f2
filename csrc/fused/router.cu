// A router for the few tokens of a decoding step: its logits, and from those the rows sorted by expert.
//
// In sorting, a CTA takes one token. Where its rows go depends on the choices of all tokens, and with so few
// it is quicker for every CTA to work those out than for CTAs to meet.
#include "fused/ranking.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kSortThreads = 512, kMaxRouterThreads = kMaxScoredRow / 8;

template <Dtype kDtype>
__device__ __forceinline__ float dot(uint4 a, uint4 b) {
  return add_products<kDtype>(add_products<kDtype>(0, a.x, b.x), a.y, b.y) +
         add_products<kDtype>(add_products<kDtype>(0, a.z, b.z), a.w, b.w);
}

// A CTA takes one expert and one token, and a thread 8 values. Normalising the row again for each expert
// costs less than a kernel of its own, and the matrix is so small that a library's GEMM is all overhead.
template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxRouterThreads)
    router_kernel(const bool early, const Router router, const Rows rows) {
  __shared__ float warp_sums[2][32];
  const int expert = blockIdx.x, token = blockIdx.y, k = 8 * threadIdx.x;
  const auto load = [&](const void* matrix, int row) {
    return ptx::ld_global_v4(static_cast<const uint16_t*>(matrix) + row * rows.width + k, k < rows.width);
  };
  enter_chain(early);
  const uint4 weights = load(router.weight, expert), scales = load(router.norm.norm_weight, 0);
  const uint16_t bias = router.bias ? static_cast<const uint16_t*>(router.bias)[expert] : 0;
  ptx::griddepcontrol_wait();
  uint4 x = load(rows.x, token);
  const float inverse_rms =
      rsqrtf(__fdividef(block_sum(dot<kDtype>(x, x), warp_sums[0]), rows.width) + router.norm.epsilon);
  x = {normalize_pair<kDtype>(x.x, inverse_rms, scales.x), normalize_pair<kDtype>(x.y, inverse_rms, scales.y),
       normalize_pair<kDtype>(x.z, inverse_rms, scales.z),
       normalize_pair<kDtype>(x.w, inverse_rms, scales.w)};
  if (expert == 0 && k < rows.width) static_cast<uint4*>(rows.out)[(token * rows.width + k) / 8] = x;
  const float logit = block_sum(dot<kDtype>(x, weights), warp_sums[1]) + widen(bias, kDtype);
  if (threadIdx.x == 0)
    static_cast<uint16_t*>(router.logits)[token * router.experts + expert] = narrow_pair(logit, 0, kDtype);
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kSortThreads)
    sorting_kernel(const bool, const Scores r, const Rows rows, const Sorted sorted) {
  constexpr int kWarps = kSortThreads / 32;
  __shared__ uint8_t chosen[kMaxRoutedTokens * kMaxTopK];
  static_assert(kMaxRoutedExperts <= 256);
  enter_chain(false);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, pairs = r.tokens * r.top_k;

  for (int token = warp; token < r.tokens; token += kWarps) {
    const Ranking<kDtype> ranking(r, token, r.top_k);
    if (lane < r.top_k) chosen[token * r.top_k + lane] = ranking.expert();
    if (token != blockIdx.x) continue;
    const uint16_t weight = ranking.weight(r.normalize);
    if (lane < r.top_k) static_cast<uint16_t*>(sorted.weights)[token * r.top_k + lane] = weight;
  }
  __syncthreads();

  const int vectors = rows.width / 8;
  for (int j = warp; j < r.top_k; j += kWarps) {
    const int pair = blockIdx.x * r.top_k + j, expert = chosen[pair];
    int place = 0;
    for (int first = 0; first < pairs; first += 32) {
      const int other = first + lane;
      place += __popc(__ballot_sync(~0u, other < pairs && chosen[other] < expert + (other < pair)));
    }
    if (lane == 0) sorted.places[pair] = place;
    const uint4* from = static_cast<const uint4*>(rows.x) + int64_t(blockIdx.x) * vectors;
    uint4* to = static_cast<uint4*>(rows.out) + int64_t(place) * vectors;
    for (int first = lane; first < vectors; first += 8 * 32) {
      uint4 held[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        held[i] = ptx::ld_global_v4(from + first + 32 * i, first + 32 * i < vectors);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (first + 32 * i < vectors) to[first + 32 * i] = held[i];
      }
    }
  }
  // From the last thread down, since the first warps are busy copying.
  if (const int expert = kSortThreads - 1 - threadIdx.x; blockIdx.x == 0 && expert <= r.experts) {
    int before = 0;
#pragma unroll 8
    for (int pair = 0; pair < pairs; ++pair) before += chosen[pair] < expert;
    sorted.offsets[expert] = before;
  }
}

}  // namespace

void run_router(const Card& card, const Router& router, const Rows& rows, void* stream) {
  const Launch how{
      .grid = dim3(router.experts, rows.count), .threads = round_up(rows.width / 8, 32), .stream = stream};
  select_dtype(rows.dtype,
               [&](auto dtype) { launch_chained<router_kernel<dtype()>>(card, how, rows.x, router, rows); });
}

void run_sorting(const Card& card, const Scores& scores, const Rows& rows, const Sorted& sorted,
                 void* stream) {
  const Launch how{.grid = dim3(scores.tokens), .threads = kSortThreads, .stream = stream};
  select_dtype(rows.dtype, [&](auto dtype) {
    launch_chained<sorting_kernel<dtype()>>(card, how, scores.logits, scores, rows, sorted);
  });
}

}  // namespace tcgen::cuda
