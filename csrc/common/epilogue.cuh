// From fp32 sums to the output: row factor, input scale and bias are applied before anything is narrowed,
// and a residual is added afterwards.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/experts.cuh"
#include "common/numbers.h"
#include "ptx/memory.cuh"

namespace tcgen {

__device__ __forceinline__ float widen(uint16_t bits, Dtype dtype) {
  return dtype == Dtype::kBf16 ? float_of(bits << 16) : __half2float(__ushort_as_half(bits));
}

// What turns the sums of one weight row into outputs.
struct alignas(8) RowTerms {
  float factor, bias;

  __device__ __forceinline__ float apply(float sum, float input_scale = 1) const {
    return fmaf(sum * input_scale, factor, bias);
  }
};

__device__ __forceinline__ uint16_t bias_bits(const Problem& problem, int expert, int row) {
  const int n = problem.weights.n;
  return problem.bias ? static_cast<const uint16_t*>(problem.bias)[int64_t(expert) * n + min(row, n - 1)] : 0;
}

// The loads behind RowTerms, to be issued early and used late.
struct PendingRow {
  RowInfo info;
  uint16_t bias;

  PendingRow() = default;

  __device__ __forceinline__ PendingRow(const Problem& problem, int expert, int row)
      : info(row_info(problem.weights, expert, row)), bias(bias_bits(problem, expert, row)) {}

  template <class Decoder>
  __device__ __forceinline__ RowTerms terms(Dtype dtype) const {
    return {Decoder::factor(info), widen(bias, dtype)};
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

// Each output is added once, so the result is reproducible. Where L2 can do the adding, nothing waits for a
// load.
__device__ __forceinline__ void add_outputs(uint16_t* out, uint2 quad, Dtype dtype, bool valid = true) {
#if __CUDA_ARCH__ >= 900
  ptx::red_add_4x16(out, quad, dtype == Dtype::kBf16, valid);
#else
  if (!valid) return;
  const auto add = [&](uint32_t a, uint32_t b) {
    return narrow_pair(widen(a, dtype) + widen(b, dtype), widen(a >> 16, dtype) + widen(b >> 16, dtype),
                       dtype);
  };
  uint2& held = *reinterpret_cast<uint2*>(out);
  held = {add(held.x, quad.x), add(held.y, quad.y)};
#endif
}

// The 32 weight rows of a warp, one to a lane. A strip is 16 of them.
class LaneRows {
 public:
  __device__ __forceinline__ LaneRows(const Weights& weights, int expert, int first_row) {
    row_.info = row_info(weights, expert, first_row + threadIdx.x % 32);
  }

  // Apart from the rest, because the previous kernel may be what writes the bias.
  __device__ __forceinline__ void load_bias(const Problem& problem, int expert, int first_row) {
    row_.bias = bias_bits(problem, expert, first_row + threadIdx.x % 32);
  }

  template <class Decoder>
  __device__ __forceinline__ Decoder decoder(int strip) const {
    if constexpr (!Decoder::kNeedsTopScale) return {};
    const auto of = [&](int row) {
      return RowInfo{.top_scale = uint8_t(
                         __shfl_sync(~0u, row_.info.top_scale, 16 * strip + threadIdx.x % 32 / 4 + row))};
    };
    return Decoder(of(0), of(8));
  }

  template <class Decoder>
  __device__ __forceinline__ RowTerms terms(Dtype dtype) const {
    return row_.terms<Decoder>(dtype);
  }

 private:
  PendingRow row_;
};

// Of the lanes' rows, the one that this lane holds in the low or high half of a strip's fragments.
__device__ __forceinline__ RowTerms fragment_terms(RowTerms lane_terms, int strip, int half) {
  const int lane = 16 * strip + 8 * half + threadIdx.x % 32 / 4;
  return {__shfl_sync(~0u, lane_terms.factor, lane), __shfl_sync(~0u, lane_terms.bias, lane)};
}

// Stores a warp's fragments (16 weight rows x 8 tokens) straight from registers, for any N and with no
// branch.
template <int kStrips>
class Output {
 public:
  __device__ __forceinline__ Output(const Problem& problem, Range tokens, int first_row, RowTerms lane_terms,
                                    Dtype dtype)
      : n_(problem.weights.n), dtype_(dtype), accumulate_(problem.accumulate) {
    const int lane = threadIdx.x % 32, row = first_row + lane % 2 * 8 + lane / 2 % 2 * 4;
    out_ = static_cast<uint16_t*>(problem.out) + int64_t(tokens.begin + lane / 4) * n_ + row;
    tokens_left_ = tokens.size() - lane / 4;
    rows_left_ = n_ - row;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) terms_[i] = fragment_terms(lane_terms, i / 2, i % 2);
  }

  // Calls use(store), where store(strip, token_block, sums, input_scales) writes a fragment. Adding to a
  // residual gets code of its own: a branch at each fragment would keep those of a plain GEMM from
  // overlapping.
  template <class Use>
  __device__ __forceinline__ void write(Use use) const {
    if (accumulate_) [[unlikely]] {
      use(Store<true>{*this});
    } else {
      use(Store<false>{*this});
    }
  }

 private:
  template <bool kAccumulate>
  struct Store {
    const Output& output;

    // `input_scales` are those of this lane's two tokens in the fragment.
    __device__ __forceinline__ void operator()(int strip, int token_block, const float (&sums)[4],
                                               float2 input_scales = {1, 1}) const {
      output.template store<kAccumulate>(strip, token_block, sums, input_scales);
    }
  };

  template <bool kAccumulate>
  __device__ __forceinline__ void store(int strip, int token_block, const float (&sums)[4],
                                        float2 input_scales) const {
    // Transposed, a lane has one token and two rows of each half. After a trade with its neighbour it has
    // four consecutive rows, and four lanes write a whole sector.
    uint32_t pairs[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTerms terms = terms_[2 * strip + half];
      pairs[half] =
          ptx::movmatrix_trans(narrow_pair(terms.apply(sums[2 * half], input_scales.x),
                                           terms.apply(sums[2 * half + 1], input_scales.y), dtype_));
    }
    const bool odd = threadIdx.x % 2;
    const uint32_t traded = __shfl_xor_sync(~0u, odd ? pairs[0] : pairs[1], 1);
    const uint2 quad = odd ? uint2{traded, pairs[1]} : uint2{pairs[0], traded};
    const int count = 8 * token_block < tokens_left_ ? rows_left_ - 16 * strip : 0;
    uint16_t* out = out_ + int64_t(8 * token_block) * n_ + 16 * strip;
    if constexpr (kAccumulate) {
      add_outputs(out, quad, dtype_, count > 0);
    } else {
      ptx::st_global_up_to_4x16(out, quad, count, n_ % 4 == 0);
    }
  }

  uint16_t* out_;
  int tokens_left_, rows_left_, n_;
  RowTerms terms_[2 * kStrips];
  Dtype dtype_;
  bool accumulate_;
};

// The input scales for Output::write. Scratch memory is padded, so that reading past the last token is
// harmless.
__device__ __forceinline__ float2 fragment_scales(const float* first_token, int token_block) {
  const float* pair = first_token + 8 * token_block + threadIdx.x % 4 * 2;
  return {pair[0], pair[1]};
}

}  // namespace tcgen
