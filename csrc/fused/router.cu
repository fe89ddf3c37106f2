// A router for the few tokens of a decoding step: its logits, and from those the rows sorted by expert.
//
// In sorting, a CTA takes one token. Where its rows go depends on the choices of all tokens, and with so few
// it is quicker for every CTA to work those out than for CTAs to meet.
#include "fused/common.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kRouteThreads = 512, kLogitThreads = 256;

// A CTA takes one expert and one token. The matrix is so small that a library's GEMM is all overhead.
template <Dtype kDtype>
__global__ void __launch_bounds__(kLogitThreads)
    logits_kernel(const bool, const Rows rows, const uint16_t* weight) {
  __shared__ float warp_sums[kLogitThreads / 32];
  weight += int64_t(blockIdx.x) * rows.width;
  const auto* x = static_cast<const uint16_t*>(rows.x) + int64_t(blockIdx.y) * rows.width;
  if (threadIdx.x == 0) ptx::prefetch_l2(weight, 2 * rows.width);
  enter_chain(false);
  float sum = 0;
#pragma unroll 2
  for (int k = 8 * threadIdx.x; k < rows.width; k += 8 * kLogitThreads) {
    const uint4 a = ptx::ld_global_v4(x + k, true), b = ptx::ld_global_v4(weight + k, true);
    sum += add_products<kDtype>(add_products<kDtype>(0, a.x, b.x), a.y, b.y) +
           add_products<kDtype>(add_products<kDtype>(0, a.z, b.z), a.w, b.w);
  }
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll
  for (int warp = 1; warp < kLogitThreads / 32; ++warp) sum += warp_sums[warp];
  static_cast<uint16_t*>(rows.out)[blockIdx.y * gridDim.x + blockIdx.x] = narrow_pair(sum, 0, kDtype);
}

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int step = 16; step > 0; step /= 2) value = max(value, __shfl_xor_sync(~0u, value, step));
  return value;
#endif
}

// Orders as the logit does, and among equals puts the first expert on top. Zero stands for no expert.
struct Choice {
  uint32_t key;

  static __device__ __forceinline__ Choice of(uint32_t logit, int expert) {
    return {(logit ^ (logit & 0x8000 ? 0xFFFF : 0x8000)) << 16 | (0xFFFF - expert)};
  }

  __device__ __forceinline__ int expert() const { return 0xFFFF - (key & 0xFFFF); }

  template <Dtype kDtype>
  __device__ __forceinline__ float logit() const {
    return widen_pair<kDtype>(key >> 16 ^ (key >> 31 ? 0x8000 : 0xFFFF)).x;
  }
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kRouteThreads)
    router_kernel(const bool, const Choices r, const Rows rows, const uint16_t* logits, const int experts,
                  const bool normalize, int* offsets) {
  constexpr int kWarps = kRouteThreads / 32;
  __shared__ uint8_t chosen[kMaxRoutedTokens * kMaxTopK];
  static_assert(kMaxRoutedExperts <= 256);
  enter_chain(false);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, pairs = r.tokens * r.top_k;

  for (int token = warp; token < r.tokens; token += kWarps) {
    Choice choices[kMaxRoutedExperts / 32];
#pragma unroll
    for (int i = 0; i < kMaxRoutedExperts / 32; ++i) {
      const int expert = lane + 32 * i;
      choices[i] = expert < experts ? Choice::of(logits[token * experts + expert], expert) : Choice{};
    }
    // Lane j ends up with the j-th best.
    Choice own{};
    for (uint32_t j = 0, ceiling = ~0u; j < r.top_k; ++j) {
      uint32_t best = 0;
#pragma unroll
      for (const Choice choice : choices) best = max(best, choice.key <= ceiling ? choice.key : 0);
      best = warp_max(best);
      if (lane == j) own = {best};
      ceiling = best - 1;
    }
    if (lane < r.top_k) chosen[token * r.top_k + lane] = own.expert();
    if (token != blockIdx.x) continue;
    const float top = __shfl_sync(~0u, own.logit<kDtype>(), 0);
    const auto weight = [&](Choice choice) { return choice.key ? __expf(choice.logit<kDtype>() - top) : 0; };
    float total = normalize ? weight(own) : 0;
    if (!normalize) {
#pragma unroll
      for (const Choice choice : choices) total += weight(choice);
    }
    total = warp_sum(total);
    if (lane < r.top_k)
      static_cast<uint16_t*>(r.weights)[token * r.top_k + lane] = narrow_pair(weight(own) / total, 0, kDtype);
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
    if (lane == 0) r.places[pair] = place;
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
  if (const int expert = kRouteThreads - 1 - threadIdx.x; blockIdx.x == 0 && expert <= experts) {
    int before = 0;
#pragma unroll 8
    for (int pair = 0; pair < pairs; ++pair) before += chosen[pair] < expert;
    offsets[expert] = before;
  }
}

}  // namespace

void run_router_logits(const Card& card, const Rows& rows, const void* weight, int experts, void* stream) {
  const Launch how{.grid = dim3(experts, rows.count), .threads = kLogitThreads, .stream = stream};
  select_dtype(rows.dtype, [&](auto dtype) {
    launch_chained<logits_kernel<dtype()>>(card, how, rows.x, rows, static_cast<const uint16_t*>(weight));
  });
}

void run_router(const Card& card, const Choices& choices, const Rows& rows, const void* logits, int experts,
                bool normalize, int* offsets, void* stream) {
  const Launch how{.grid = dim3(choices.tokens), .threads = kRouteThreads, .stream = stream};
  select_dtype(rows.dtype, [&](auto dtype) {
    launch_chained<router_kernel<dtype()>>(card, how, logits, choices, rows,
                                           static_cast<const uint16_t*>(logits), experts, normalize, offsets);
  });
}

}  // namespace tcgen::cuda
