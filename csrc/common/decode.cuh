// Turns packed weights into tensor-core operands, in registers.
//
// A decoder serves one lane's two rows of a 16-row MMA tile, `low` and `high` (8 further). It folds the block
// scale into each weight, times a power of two that `factor` takes out again in the epilogue.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/numbers.h"
#include "ptx/bits.cuh"
#include "ptx/mma.cuh"

namespace tcgen {

// Two 16-bit floats in a register.
template <Dtype kDtype>
struct Pair {
  using Vector = std::conditional_t<kDtype == Dtype::kBf16, __nv_bfloat162, __half2>;
  static constexpr int kMantissa = kDtype == Dtype::kBf16 ? 7 : 10;
  static constexpr int kBias = kDtype == Dtype::kBf16 ? 127 : 15;

  static constexpr uint32_t power_of_two(int exponent) {
    return ((exponent + kBias) << kMantissa) * 0x10001u;
  }

  static __device__ __forceinline__ Vector vector(uint32_t bits) { return reinterpret_cast<Vector&>(bits); }
  static __device__ __forceinline__ uint32_t bits(Vector vector) {
    return reinterpret_cast<uint32_t&>(vector);
  }
  static __device__ __forceinline__ uint32_t mul(uint32_t a, uint32_t b) {
    return bits(__hmul2(vector(a), vector(b)));
  }

  // `a` times one half of `b`; the broadcast is an operand modifier and costs nothing.
  static __device__ __forceinline__ uint32_t mul_by_half(uint32_t a, uint32_t b, int half) {
    const auto value = half ? vector(b).y : vector(b).x;
    return bits(__hmul2(vector(a), Vector(value, value)));
  }
};

// Byte `byte` of both words, zero-extended into the two halves of a register.
template <Format kFormat>
__device__ __forceinline__ uint32_t spread_scales(uint2 words, int byte) {
  // The odd bytes replicate the sign, which an E4M3 scale never has.
  const uint32_t spread = ptx::prmt(words.x, words.y, 0xC480 + byte * 0x1111);
  return kFormat == Format::kNvfp4 ? spread : spread & 0x00FF00FF;
}

// MXFP4's scales span more than any 16-bit type, so each is taken relative to the largest of its row,
// which becomes 2^kTop.
template <Dtype kDtype, int kTop>
class RelativeExponents {
  static constexpr int kTopField = kTop + Pair<kDtype>::kBias;

 public:
  RelativeExponents() = default;
  __device__ RelativeExponents(RowInfo low, RowInfo high)
      : offsets_(ptx::prmt(kTopField - low.top_scale, kTopField - high.top_scale, 0x5410)) {}

  __device__ __forceinline__ uint32_t operator()(uint2 words, int byte) const {
    const uint32_t bytes = spread_scales<Format::kMxfp4>(words, byte);
    return __viaddmin_s16x2_relu(bytes, offsets_, kTopField * 0x10001u) << Pair<kDtype>::kMantissa;
  }

 private:
  uint32_t offsets_;
};

// To bf16 or fp16, exactly. A code's three magnitude bits, moved to the lowest exponent bits and the highest
// mantissa bit, are its value times 2^(1 - bias), subnormal included. One multiplication then scales two
// weights.
template <Dtype kDtype, Format kFormat>
class Decoder16 {
  using P = Pair<kDtype>;
  static constexpr bool kBf16 = kDtype == Dtype::kBf16;
  static constexpr int kCodeExponent = 1 - P::kBias;
  // The most by which a scale can be raised without overflowing.
  static constexpr int kScaleExponent = kFormat == Format::kNvfp4 ? (kBf16 ? 118 : 7) : (kBf16 ? 126 : 15);

 public:
  Decoder16() = default;
  __device__ Decoder16(RowInfo low, RowInfo high) : exponents_(low, high) {}

  static __device__ float factor(RowInfo row) {
    constexpr float kUndo = float(1 << (1 - kCodeExponent - kScaleExponent)) / 2;
    return (kFormat == Format::kNvfp4 ? row.multiplier() : decode_scale(kFormat, row.top_scale)) * kUndo;
  }

  // The multipliers of one block of both rows. `words` holds four scale bytes of each.
  __device__ __forceinline__ uint32_t scales(uint2 words, int byte) const {
    if constexpr (kFormat == Format::kMxfp4) return exponents_(words, byte);
    // The same move of bits gives scale * 2^(7 - bias), and is as exact for subnormal scales.
    const uint32_t tiny = spread_scales<kFormat>(words, byte) << (P::kMantissa - 3);
    if constexpr (kBf16) return P::mul(P::mul(tiny, P::power_of_two(119)), P::power_of_two(119));
    return P::mul(tiny, P::power_of_two(15));
  }

  // Nibbles j and j + 4 of `word` become pairs[j], unscaled. Moving the magnitudes of two nibbles away from
  // their signs at once brings this to 11 instructions for 8 weights.
  static __device__ __forceinline__ void unpack(uint32_t word, uint32_t (&pairs)[4]) {
    constexpr int kGap = 13 - P::kMantissa, kNear = kBf16 ? 1 : 2, kFar = 3 - kNear;
    constexpr uint32_t kSigns = 0x80008000u | 0x80008000u >> 4 * kNear;
    constexpr uint32_t kValue = (0x8000u | 7u << (P::kMantissa - 1)) * 0x10001u;
    const uint32_t upper = ptx::lop3_select(kSigns, word, word >> kGap);
    const uint32_t lower = ptx::lop3_select(kSigns, word << 4 * kFar, word << (4 * kFar - kGap));
    pairs[3] = upper & kValue;
    pairs[3 - kNear] = upper << 4 * kNear & kValue;
    pairs[3 - kFar] = lower & kValue;
    pairs[0] = lower << 4 * kNear & kValue;
  }

  // The A fragments of four k16 steps, for a lane that holds one whole chunk of each row, from the first or
  // second 16 k of it. The order of k within a product is free, so step s takes k = 4 s ... 4 s + 3 of those.
  __device__ __forceinline__ void block(uint4 low, uint4 high, uint2 scale_words, int chunk, int half,
                                        uint4 (&fragments)[4]) const {
    const uint32_t scales =
        this->scales(scale_words, kFormat == Format::kNvfp4 ? chunk % 2 * 2 + half : chunk);
    uint32_t pairs[2][2][4];
    unpack(half ? low.z : low.x, pairs[0][0]), unpack(half ? high.z : high.x, pairs[0][1]);
    unpack(half ? low.w : low.y, pairs[1][0]), unpack(half ? high.w : high.y, pairs[1][1]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      fragments[k_of_nibble(j) / 4] = {
          P::mul_by_half(pairs[0][0][j], scales, 0), P::mul_by_half(pairs[0][1][j], scales, 1),
          P::mul_by_half(pairs[1][0][j], scales, 0), P::mul_by_half(pairs[1][1][j], scales, 1)};
    }
  }

  // The A fragments of two k16 steps in the true order of k, for an input that the tensor cores read
  // themselves. `low` and `high` are word lane % 4 of a chunk, as ldmatrix gives them: half a block, of
  // which half belongs to lane ^ 2.
  __device__ __forceinline__ void chunk_in_order(uint32_t low, uint32_t high, uint32_t first_scales,
                                                 uint32_t second_scales, uint4& first, uint4& second) const {
    const bool upper = threadIdx.x & 2;
    const uint32_t received = __shfl_xor_sync(~0u, ptx::prmt(low, high, upper ? 0x6420 : 0x7531), 2);
    uint32_t pairs[2][4];
    unpack(ptx::prmt(low, received, upper ? 0x3514 : 0x5240), pairs[0]);
    unpack(ptx::prmt(high, received, upper ? 0x3716 : 0x7260), pairs[1]);
    first = {P::mul_by_half(pairs[0][0], first_scales, 0), P::mul_by_half(pairs[1][0], first_scales, 1),
             P::mul_by_half(pairs[0][1], first_scales, 0), P::mul_by_half(pairs[1][1], first_scales, 1)};
    second = {P::mul_by_half(pairs[0][2], second_scales, 0), P::mul_by_half(pairs[1][2], second_scales, 1),
              P::mul_by_half(pairs[0][3], second_scales, 0), P::mul_by_half(pairs[1][3], second_scales, 1)};
  }

 private:
  RelativeExponents<kDtype, kScaleExponent> exponents_;
};

// Multiplies the fragments of Decoder16::block by the 16 inputs that they meet.
template <Dtype kDtype>
__device__ __forceinline__ void mma_block(float (&sums)[4], const uint4 (&fragments)[4], uint4 first,
                                          uint4 second) {
  ptx::mma_m16n8k16<kDtype>(sums, fragments[0], first.x, first.y);
  ptx::mma_m16n8k16<kDtype>(sums, fragments[1], first.z, first.w);
  ptx::mma_m16n8k16<kDtype>(sums, fragments[2], second.x, second.y);
  ptx::mma_m16n8k16<kDtype>(sums, fragments[3], second.z, second.w);
}

// To E4M3. A block has eight magnitudes: they are scaled and rounded once, into an 8-byte table, and a
// byte permute looks up four weights at a time. A row's scales are shifted so that its largest is in [32,
// 64).
template <Format kFormat>
class Decoder8 {
  using P = Pair<Dtype::kFp16>;
  static constexpr int kTop = 5;

  static __device__ int top_exponent(RowInfo row) {
    return int(bits_of(E4m3::decode(max(row.top_scale, 1))) >> 23) - 127;
  }

 public:
  Decoder8() = default;
  __device__ Decoder8(RowInfo low, RowInfo high)
      : exponents_(low, high),
        shifts_(ptx::prmt(P::power_of_two(kTop - top_exponent(low)),
                          P::power_of_two(kTop - top_exponent(high)), 0x5410)) {}

  static __device__ float factor(RowInfo row) {
    if constexpr (kFormat == Format::kMxfp4) return decode_scale(kFormat, row.top_scale) / (1 << kTop);
    return row.multiplier() * float_of((127 + top_exponent(row) - kTop) << 23);
  }

  // The A fragments of a tile's four k32 steps from one chunk of each row; `fp8_position` orders the input to
  // match.
  __device__ __forceinline__ void chunk(uint4 low, uint4 high, uint2 scale_words, int chunk,
                                        uint4 (&fragments)[4]) const {
    const uint32_t first = scales(scale_words, kFormat == Format::kNvfp4 ? chunk % 2 * 2 : chunk);
    const uint32_t second = kFormat == Format::kNvfp4 ? scales(scale_words, chunk % 2 * 2 + 1) : first;
    block<&uint4::x>({low.x, low.y}, table(first, 0), fragments);
    block<&uint4::y>({high.x, high.y}, table(first, 1), fragments);
    block<&uint4::z>({low.z, low.w}, table(second, 0), fragments);
    block<&uint4::w>({high.z, high.w}, table(second, 1), fragments);
  }

 private:
  __device__ __forceinline__ uint32_t scales(uint2 words, int byte) const {
    if constexpr (kFormat == Format::kMxfp4) return exponents_(words, byte);
    const uint32_t shifted =
        P::mul(ptx::cvt_f16x2_e4m3x2(ptx::prmt(words.x, words.y, 0x40 + byte * 0x11)), shifts_);
    // An all-zero block may have any scale, and zero times infinity is NaN.
    return P::bits(__hmin2(P::vector(shifted), P::vector(P::power_of_two(kTop + 1))));
  }

  static __device__ __forceinline__ uint2 table(uint32_t scales, int half) {
    const auto times = [&](float a, float b) {
      return P::mul_by_half(P::bits(__floats2half2_rn(a, b)), scales, half);
    };
    return {ptx::cvt_e4m3x4_f16x4(times(0, 0.5), times(1, 1.5)),
            ptx::cvt_e4m3x4_f16x4(times(2, 3), times(4, 6))};
  }

  template <unsigned uint4::* kRegister>
  static __device__ __forceinline__ void block(uint2 words, uint2 table, uint4 (&fragments)[4]) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t word = step < 2 ? words.x : words.y;
      const uint32_t magnitudes = ptx::prmt(table.x, table.y, (word & 0x77777777) >> step % 2 * 16);
      const uint32_t signs = ptx::prmt(word << 4, word, step % 2 ? 0x7362 : 0x5140);
      fragments[step].*kRegister = ptx::lop3_select(0x80808080, signs, magnitudes);
    }
  }

  RelativeExponents<Dtype::kFp16, kTop> exponents_;
  uint32_t shifts_;
};

// Where in its 128 bytes of rounded input a k tile keeps the value that meets this nibble of this block.
constexpr int fp8_position(int block, int nibble) {
  return nibble / 4 * 32 + block % 2 * 16 + block / 2 * 4 + nibble % 4;
}

// Offset in a tile of the scale words that hold the scales of `chunk`, for `row` and `row + 8`.
constexpr int chunk_scale_offset(Format format, int row, int chunk) {
  return scale_offset(row, format == Format::kNvfp4 ? chunk / 2 * 4 : 0);
}

}  // namespace tcgen
