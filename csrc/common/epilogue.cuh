// From fp32 sums to the output: row factor, input scale and bias are applied before anything is narrowed.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/experts.cuh"
#include "common/numbers.h"
#include "ptx/memory.cuh"

namespace tcgen {

// What turns the sums of one weight row into outputs.
struct alignas(8) RowTerms {
  float factor, bias;

  __device__ __forceinline__ float apply(float sum, float input_scale = 1) const {
    return fmaf(sum * input_scale, factor, bias);
  }
};

// The loads behind RowTerms, to be issued early and used late.
struct PendingRow {
  RowInfo info;
  uint16_t bias;

  PendingRow() = default;

  __device__ __forceinline__ PendingRow(const Problem& problem, int expert, int row)
      : info(row_info(problem.weights, expert, row)), bias(0) {
    const int n = problem.weights.n;
    if (problem.bias)
      bias = static_cast<const uint16_t*>(problem.bias)[int64_t(expert) * n + min(row, n - 1)];
  }

  template <class Decoder>
  __device__ __forceinline__ RowTerms terms(Dtype dtype) const {
    return {Decoder::factor(info),
            dtype == Dtype::kBf16 ? float_of(bias << 16) : __half2float(__ushort_as_half(bias))};
  }
};

__device__ __forceinline__ uint32_t narrow_pair(float low, float high, Dtype dtype) {
  if (dtype == Dtype::kBf16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ void operator+=(float4& a, float4 b) {
  a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w;
}

// Finishes and stores the outputs of weight rows `row` ... `row + 3` for one token.
__device__ __forceinline__ void store_quad(const Problem& problem, int token, int row, float4 sums,
                                           const RowTerms* terms, float input_scale) {
  const int n = problem.weights.n;
  const uint2 bits{
      narrow_pair(terms[0].apply(sums.x, input_scale), terms[1].apply(sums.y, input_scale), problem.dtype),
      narrow_pair(terms[2].apply(sums.z, input_scale), terms[3].apply(sums.w, input_scale), problem.dtype)};
  uint16_t* out = static_cast<uint16_t*>(problem.out) + int64_t(token) * n + row;
  if (n % 4 == 0) {
    if (row < n) *reinterpret_cast<uint2*>(out) = bits;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row + i < n) out[i] = (i < 2 ? bits.x : bits.y) >> i % 2 * 16;
  }
}

// A CTA's sums in shared memory, on their way from MMA fragments (weight rows x tokens) to rows of the
// output. Layout: RowTerms[rows], then float[part][token][pitch]. `sum_tile_bytes` gives the size.
class SumTile {
 public:
  __device__ SumTile(void* memory, int rows) : terms_(static_cast<RowTerms*>(memory)), rows_(rows) {}

  __device__ __forceinline__ void set_terms(int row, RowTerms terms) const { terms_[row] = terms; }

  __device__ __forceinline__ float* at(int token, int row) const {
    return reinterpret_cast<float*>(terms_ + rows_) + token * sum_tile_pitch(rows_) + row;
  }

  // Writes a warp's 16 x 8 fragment.
  __device__ __forceinline__ void set_fragment(int first_token, int first_row, const float (&sums)[4]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *at(first_token + lane % 4 * 2 + i % 2, first_row + lane / 4 + i / 2 * 8) = sums[i];
  }

  // Stores every `parts`-th token from `part` on. total(at(token, row)) gives four rows' whole sums.
  // `threads` is a multiple of rows / 4.
  template <class Total>
  __device__ __forceinline__ void store(const Problem& problem, Range tokens, int first_row,
                                        const float* input_scales, unsigned threads, int part, int parts,
                                        Total total) const {
    const unsigned quads = rows_ / 4, row = threadIdx.x % quads * 4;
    const RowTerms terms[4] = {terms_[row], terms_[row + 1], terms_[row + 2], terms_[row + 3]};
#pragma unroll 2
    for (int token = threadIdx.x / quads * parts + part; token < tokens.size();
         token += threads / quads * parts) {
      const float input_scale = input_scales ? input_scales[tokens.begin + token] : 1;
      store_quad(problem, tokens.begin + token, first_row + row, total(at(token, row)), terms, input_scale);
    }
  }

  __device__ __forceinline__ void store(const Problem& problem, Range tokens, int first_row,
                                        const float* input_scales, unsigned threads) const {
    store(problem, tokens, first_row, input_scales, threads, 0, 1,
          [](const float* sums) { return *reinterpret_cast<const float4*>(sums); });
  }

 private:
  RowTerms* terms_;
  int rows_;
};

}  // namespace tcgen
