// A warp's choice of experts for one token, from the router's logits.
#pragma once

#include "fused/common.cuh"

namespace tcgen::cuda {

__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, value);
#else
  for (int step = 16; step > 0; step /= 2) value = min(value, __shfl_xor_sync(~0u, value, step));
  return value;
#endif
}

// Lane j ends up with the j-th best expert, for j < `count`.
template <Dtype kDtype>
class Ranking {
 public:
  __device__ __forceinline__ Ranking(const Scores& scores, int token, int count) {
    const int lane = threadIdx.x % 32;
    const auto* logits = static_cast<const uint16_t*>(scores.logits) + token * scores.experts;
#pragma unroll
    for (int i = 0; i < kMaxRoutedExperts / 32; ++i) {
      const int expert = lane + 32 * i;
      keys_[i] = expert < scores.experts ? key_of(logits[expert], expert) : 0;
    }
#pragma unroll 1
    for (uint32_t j = 0, ceiling = ~0u; j < count; ++j) {
      uint32_t gap = ceiling;  // which wraps around for the keys above it
#pragma unroll
      for (const uint32_t key : keys_) gap = min(gap, ceiling - key);
      const uint32_t best = ceiling - warp_min(gap);
      if (lane == j) own_ = best;
      ceiling = best - 1;
    }
  }

  __device__ __forceinline__ int expert() const { return 0xFFFF - (own_ & 0xFFFF); }

  // The bits of its softmax weight: among the ranked experts if `normalize`, else among all.
  __device__ __forceinline__ uint16_t weight(bool normalize) const {
    const float top = __shfl_sync(~0u, logit_of(own_), 0);
    const auto relative = [&](uint32_t key) { return key ? __expf(logit_of(key) - top) : 0; };
    float total = normalize ? relative(own_) : 0;
    if (!normalize) {
#pragma unroll
      for (const uint32_t key : keys_) total += relative(key);
    }
    return narrow_pair(relative(own_) / warp_sum(total), 0, kDtype);
  }

 private:
  // Orders as the logit does, and among equals puts the first expert on top. Zero stands for no expert.
  static __device__ __forceinline__ uint32_t key_of(uint32_t logit, int expert) {
    return (logit ^ (logit & 0x8000 ? 0xFFFF : 0x8000)) << 16 | (0xFFFF - expert);
  }

  static __device__ __forceinline__ float logit_of(uint32_t key) {
    return widen_pair(key >> 16 ^ (key >> 31 ? 0x8000 : 0xFFFF), kDtype).x;
  }

  uint32_t keys_[kMaxRoutedExperts / 32], own_ = 0;
};

}  // namespace tcgen::cuda
