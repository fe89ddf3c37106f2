// From fp32 sums to the output: row factor, input scale and bias are applied before anything is narrowed,
// and a gate is applied or a residual added afterwards.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/experts.cuh"
#include "common/numbers.h"
#include "ptx/bits.cuh"
#include "ptx/memory.cuh"

namespace tcgen {

inline constexpr float kLog2e = 1.44269504f;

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

__device__ __forceinline__ float2 widen_pair(uint32_t pair, Dtype dtype) {
  if (dtype == Dtype::kBf16) return {float_of(pair << 16), float_of(pair & 0xFFFF0000)};
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

// Never contracted into a multiply-add, which would skip a rounding.
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b, Dtype dtype) {
  const auto product = [&](auto pair) {
    pair = __hmul2_rn(reinterpret_cast<decltype(pair)&>(a), reinterpret_cast<decltype(pair)&>(b));
    return reinterpret_cast<uint32_t&>(pair);
  };
  return dtype == Dtype::kBf16 ? product(__nv_bfloat162{}) : product(__half2{});
}

// Multiplies each x by a polynomial in x^2, whose highest term comes first.
template <int kCount, int kTerms>
__device__ __forceinline__ void times_even_polynomial(float (&values)[kCount], const float (&terms)[kTerms]) {
#pragma unroll
  for (float& x : values) {
    float sum = terms[0];
#pragma unroll
    for (int i = 1; i < kTerms; ++i) sum = fmaf(sum, x * x, terms[i]);
    x *= sum;
  }
}

// Replaces `ups` by activation(gates) * ups, rounding after each of the two steps as PyTorch does. All
// three are x * sigmoid(logit(x)).
template <int kPairs>
__device__ __forceinline__ void apply_gate(Activation activation, const uint32_t (&gates)[kPairs],
                                           uint32_t (&ups)[kPairs], Dtype dtype) {
  float x[2 * kPairs], logits[2 * kPairs];
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i) {
    const float2 both = widen_pair(gates[i / 2], dtype);
    logits[i] = x[i] = i % 2 ? both.y : both.x;
  }
  // A minimax fit for the normal distribution: GELU is within 2e-5 of its value, plus 4e-9 |x|.
  if (activation == kGelu)
    times_even_polynomial(logits, {2.42649444e-9f, -1.99867140e-7f, 6.52529052e-6f, -9.65523351e-5f,
                                   -1.31865122e-4f, 7.28009658e-2f, 1.59568874f});
  if (activation == kGeluTanh) times_even_polynomial(logits, {0.0713548163f, 1.59576912f});
  const auto activated = [&](int i) { return x[i] * ptx::rcp(1 + ptx::ex2(-kLog2e * logits[i])); };
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    ups[i] = multiply_pairs(narrow_pair(activated(2 * i), activated(2 * i + 1), dtype), ups[i], dtype);
  }
}

__device__ __forceinline__ uint4 gated(Activation activation, uint4 gates, uint4 ups, Dtype dtype) {
  uint32_t pairs[] = {ups.x, ups.y, ups.z, ups.w};
  apply_gate(activation, {gates.x, gates.y, gates.z, gates.w}, pairs, dtype);
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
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

// Eight neighbouring outputs of one token, from a multiple of 8 on.
template <bool kWholeEights = false>
__device__ __forceinline__ void store_outputs(const Problem& problem, int token, int first, uint4 outputs) {
  const int n = problem.outputs();
  uint16_t* out = static_cast<uint16_t*>(problem.out) + int64_t(token) * n + first;
  if (problem.accumulate) {
    add_outputs(out, {outputs.x, outputs.y}, problem.dtype, first < n);
    add_outputs(out + 4, {outputs.z, outputs.w}, problem.dtype, first < n);
    return;
  }
  if (kWholeEights || n % 8 == 0) {
    if (first < n) *reinterpret_cast<uint4*>(out) = outputs;
    return;
  }
  const uint32_t pairs[] = {outputs.x, outputs.y, outputs.z, outputs.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i < n) out[i] = pairs[i / 2] >> i % 2 * 16;
  }
}

// The 32 weight rows of a warp, one to a lane. A strip is 16 of them.
class LaneRows {
 public:
  __device__ __forceinline__ LaneRows(const Problem& problem, int expert, int first_row) {
    row_.info = row_info(problem.weights, expert, stored_row(problem, first_row + threadIdx.x % 32));
  }

  // Apart from the rest, because the previous kernel may be what writes the bias.
  __device__ __forceinline__ void load_bias(const Problem& problem, int expert, int first_row) {
    row_.bias = bias_bits(problem, expert, stored_row(problem, first_row + threadIdx.x % 32));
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
// branch. A gate takes two strips, which hold its two operands.
template <int kStrips>
class Output {
  enum class Mode { kStore, kAccumulate, kGate };

 public:
  __device__ __forceinline__ Output(const Problem& problem, Range tokens, int first_row, RowTerms lane_terms,
                                    Dtype dtype)
      : problem_(problem), dtype_(dtype) {
    const bool gates = kStrips == 2 && problem.gate;
    const int lane = threadIdx.x % 32, row = (first_row >> gates) + lane % 2 * 8 + lane / 2 % 2 * 4;
    n_ = problem.weights.n >> gates;
    out_ = static_cast<uint16_t*>(problem.out) + int64_t(tokens.begin + lane / 4) * n_ + row;
    tokens_left_ = tokens.size() - lane / 4;
    rows_left_ = n_ - row;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) terms_[i] = fragment_terms(lane_terms, i / 2, i % 2);
  }

  // Calls use(store), where store(token_block, sums, input_scales) writes a fragment of each strip. Each mode
  // gets code of its own: a branch at each fragment would keep those of a plain GEMM from overlapping.
  template <class Use>
  __device__ __forceinline__ void write(Use use) const {
    if (problem_.accumulate) [[unlikely]] {
      use(Store<Mode::kAccumulate>{*this});
    } else if (kStrips == 2 && problem_.gate) [[unlikely]] {
      if constexpr (kStrips == 2) use(Store<Mode::kGate>{*this});
    } else {
      use(Store<Mode::kStore>{*this});
    }
  }

 private:
  template <Mode kMode>
  struct Store {
    const Output& output;

    // `input_scales` are those of this lane's two tokens in the fragment.
    __device__ __forceinline__ void operator()(int token_block, const float (*sums)[4],
                                               float2 input_scales = {1, 1}) const {
      output.template finish<kMode>(token_block, sums, input_scales);
    }
  };

  template <Mode kMode>
  __device__ __forceinline__ void finish(int token_block, const float (*sums)[4], float2 input_scales) const {
    uint32_t pairs[kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const float* two = sums[i / 2] + i % 2 * 2;
      pairs[i / 2][i % 2] = narrow_pair(terms_[i].apply(two[0], input_scales.x),
                                        terms_[i].apply(two[1], input_scales.y), dtype_);
    }
    if constexpr (kMode == Mode::kGate) {
      apply_gate(problem_.gate, pairs[0], pairs[1], dtype_);
      store<kMode>(0, token_block, pairs[1]);
    } else {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) store<kMode>(strip, token_block, pairs[strip]);
    }
  }

  template <Mode kMode>
  __device__ __forceinline__ void store(int strip, int token_block, const uint32_t (&pairs)[2]) const {
    // Transposed, a lane has one token and two rows of each half. After a trade with its neighbour it has
    // four consecutive rows, and four lanes write a whole sector.
    const uint32_t low = ptx::movmatrix_trans(pairs[0]), high = ptx::movmatrix_trans(pairs[1]);
    const bool odd = threadIdx.x % 2;
    const uint32_t traded = __shfl_xor_sync(~0u, odd ? low : high, 1);
    const uint2 quad = odd ? uint2{traded, high} : uint2{low, traded};
    const int count = 8 * token_block < tokens_left_ ? rows_left_ - 16 * strip : 0;
    uint16_t* out = out_ + int64_t(8 * token_block) * n_ + 16 * strip;
    if constexpr (kMode == Mode::kAccumulate) {
      add_outputs(out, quad, dtype_, count > 0);
    } else {
      ptx::st_global_up_to_4x16(out, quad, count, kMode == Mode::kGate || n_ % 4 == 0);
    }
  }

  const Problem& problem_;
  uint16_t* out_;
  int tokens_left_, rows_left_, n_;
  RowTerms terms_[2 * kStrips];
  Dtype dtype_;
};

// The input scales for Output::write. Scratch memory is padded, so that reading past the last token is
// harmless.
__device__ __forceinline__ float2 fragment_scales(const float* first_token, int token_block) {
  const float* pair = first_token + 8 * token_block + threadIdx.x % 4 * 2;
  return {pair[0], pair[1]};
}

}  // namespace tcgen
