// What the kernels between the GEMMs share: arithmetic on 16-bit pairs, and their place in the chain.
#pragma once

#include "common/chain.cuh"
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "fused/kernels.h"

namespace tcgen::cuda {

// Never contracted into a multiply-add, which would skip a rounding.
template <Dtype kDtype>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  return Pair<kDtype>::bits(__hadd2_rn(Pair<kDtype>::vector(a), Pair<kDtype>::vector(b)));
}

template <Dtype kDtype>
__device__ __forceinline__ float add_products(float sum, uint32_t a, uint32_t b) {
  const float2 x = widen_pair(a, kDtype), y = widen_pair(b, kDtype);
  return fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
}

// The last step of RMSNorm.
template <Dtype kDtype>
__device__ __forceinline__ uint32_t normalize_pair(uint32_t pair, float inverse_rms, uint32_t weights,
                                                   bool plus_one = false) {
  const float2 x = widen_pair(pair, kDtype), w = widen_pair(weights, kDtype);
  if (plus_one) return narrow_pair(x.x * inverse_rms * (1 + w.x), x.y * inverse_rms * (1 + w.y), kDtype);
  return multiply_pairs(weights, narrow_pair(x.x * inverse_rms, x.y * inverse_rms, kDtype), kDtype);
}

template <class Value>
__device__ __forceinline__ Value warp_sum(Value value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

__device__ __forceinline__ float block_sum(float value, float (&warp_sums)[32]) {
  const int lane = threadIdx.x % 32;
  value = warp_sum(value);
  if (lane == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? warp_sums[lane] : 0);
}

// In units of log 2.
template <Dtype kDtype>
__device__ __forceinline__ float sink_score(const Heads& heads, int head) {
  return heads.sinks ? widen(static_cast<const uint16_t*>(heads.sinks)[head], kDtype) * kLog2e : -INFINITY;
}

// cap * tanh(score / cap). The hardware's tanh has 11 bits, too few for what goes into an exponent.
struct SoftCap {
  float cap, gain;

  explicit SoftCap(float cap) : cap(cap), gain(cap ? 2 * kLog2e / cap : 0) {}

  __device__ __forceinline__ explicit operator bool() const { return cap; }

  __device__ __forceinline__ float operator()(float score) const {
    return cap * fmaf(-2, ptx::rcp(1 + ptx::ex2(score * gain)), 1);
  }
};

// Releases the next kernel as soon as chain.cuh allows. If `early`, the caller goes on to load what it can,
// and waits before it reads the previous GEMM's output or writes anything.
__device__ __forceinline__ void enter_chain(bool early) {
  if (!early) ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
}

// Launches kKernel(early, args...). `input` is the one operand that the previous GEMM may have written.
template <auto kKernel, class... Args>
void launch_chained(const Card& card, Launch how, const void* input, const Args&... args) {
  const Link link(how.stream);
  how.overlap = card.code_sm >= 90;
  raise_smem_limit<kKernel>();
  launch<kKernel>(how, link.follows_gemm_of(input), args...);
  link.close();
}

template <class Use>
void select_head(const Heads& heads, Use use) {
  select_dtype(heads.dtype, [&](auto dtype) {
    select<64, 96, 128, 256>(heads.head_dim, [&](auto dim) { use(dtype, dim); });
  });
}

}  // namespace tcgen::cuda
