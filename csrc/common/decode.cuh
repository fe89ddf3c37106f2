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

// Picks one of the four scale bytes in a word, for spread_scales.
constexpr uint32_t scale_selector(int byte) { return 0xC480 + byte * 0x1111; }

// Which byte of its scale word belongs to the first or second 16 k of a chunk.
constexpr int chunk_scale_byte(Format format, int chunk, int half) {
  return format == Format::kNvfp4 ? chunk % 2 * 2 + half : chunk;
}

// The selected byte of both words, zero-extended into the two halves of a register.
template <Format kFormat>
__device__ __forceinline__ uint32_t spread_scales(uint2 words, uint32_t selector) {
  // The odd bytes replicate the sign, which an E4M3 scale never has.
  const uint32_t spread = ptx::prmt(words.x, words.y, selector);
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

  __device__ __forceinline__ uint32_t operator()(uint2 words, uint32_t selector) const {
    const uint32_t bytes = spread_scales<Format::kMxfp4>(words, selector);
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
  static constexpr bool kNeedsTopScale = kFormat == Format::kMxfp4;

  Decoder16() = default;
  __device__ Decoder16(RowInfo low, RowInfo high) : exponents_(low, high) {}

  static __device__ float factor(RowInfo row) {
    constexpr float kUndo = float(1 << (1 - kCodeExponent - kScaleExponent)) / 2;
    return (kFormat == Format::kNvfp4 ? row.multiplier() : decode_scale(kFormat, row.top_scale)) * kUndo;
  }

  // The multipliers of one block of both rows. `words` holds four scale bytes of each.
  __device__ __forceinline__ uint32_t scales(uint2 words, uint32_t selector) const {
    if constexpr (kFormat == Format::kMxfp4) return exponents_(words, selector);
    // The same move of bits gives scale * 2^(7 - bias), and is as exact for subnormal scales.
    const uint32_t tiny = spread_scales<kFormat>(words, selector) << (P::kMantissa - 3);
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
  static __device__ __forceinline__ void block(uint2 low, uint2 high, uint32_t scales,
                                               uint4 (&fragments)[4]) {
    uint32_t pairs[2][2][4];
    unpack(low.x, pairs[0][0]), unpack(high.x, pairs[0][1]);
    unpack(low.y, pairs[1][0]), unpack(high.y, pairs[1][1]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      fragments[k_of_nibble(j) / 4] = {
          P::mul_by_half(pairs[0][0][j], scales, 0), P::mul_by_half(pairs[0][1][j], scales, 1),
          P::mul_by_half(pairs[1][0][j], scales, 0), P::mul_by_half(pairs[1][1][j], scales, 1)};
    }
  }

  // For an input that the tensor cores read themselves, k must keep its true order. ldmatrix gives a lane
  // word lane % 4 of a chunk of both rows: half a block, of which half belongs to lane ^ 2. After this trade
  // each word holds the lane's own share of both blocks of the chunk.
  static __device__ __forceinline__ uint2 trade(uint32_t low, uint32_t high, const uint32_t* selectors) {
    const uint32_t received = __shfl_xor_sync(~0u, ptx::prmt(low, high, selectors[0]), 2);
    return {ptx::prmt(low, received, selectors[1]), ptx::prmt(high, received, selectors[2])};
  }

  static __device__ __forceinline__ void trade_selectors(uint32_t* selectors) {
    const bool upper = threadIdx.x & 2;
    selectors[0] = upper ? 0x6420 : 0x7531, selectors[1] = upper ? 0x3514 : 0x5240,
    selectors[2] = upper ? 0x3716 : 0x7260;
  }

  // The A fragment of the first or second block of a traded chunk.
  static __device__ __forceinline__ uint4 fragment(uint2 words, int block, uint32_t scales) {
    uint32_t low[4], high[4];
    unpack(words.x, low), unpack(words.y, high);
    return {P::mul_by_half(low[2 * block], scales, 0), P::mul_by_half(high[2 * block], scales, 1),
            P::mul_by_half(low[2 * block + 1], scales, 0), P::mul_by_half(high[2 * block + 1], scales, 1)};
  }

 private:
  RelativeExponents<kDtype, kScaleExponent> exponents_;
};

__device__ __forceinline__ uint2 half_of(uint4 chunk, int half) {
  return half ? uint2{chunk.z, chunk.w} : uint2{chunk.x, chunk.y};
}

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
  // An E4M3 scale times a code is exact either for 0.5, 1, 2 and 4, or, in units of 1.5, for 1.5, 3 and 6.
  // Those hold two thirds of a block's energy. Under MXFP4's powers of two all are exact as they are.
  static constexpr float kUnit = kFormat == Format::kNvfp4 ? 1.5f : 1;

  static __device__ int top_exponent(RowInfo row) {
    return int(bits_of(E4m3::decode(max(row.top_scale, 1))) >> 23) - 127;
  }

 public:
  static constexpr bool kNeedsTopScale = true;

  Decoder8() = default;
  __device__ Decoder8(RowInfo low, RowInfo high)
      : exponents_(low, high),
        shifts_(ptx::prmt(P::power_of_two(kTop - top_exponent(low)),
                          P::power_of_two(kTop - top_exponent(high)), 0x5410)) {}

  static __device__ float factor(RowInfo row) {
    if constexpr (kFormat == Format::kMxfp4) return decode_scale(kFormat, row.top_scale) / (1 << kTop);
    return row.multiplier() * kUnit * float_of((127 + top_exponent(row) - kTop) << 23);
  }

  struct Tables {
    uint2 low, high;
  };

  // For the first or second 16 k of `chunk`.
  __device__ __forceinline__ Tables tables(uint2 scale_words, int chunk, int half) const {
    const uint32_t both = scales(scale_words, chunk_scale_byte(kFormat, chunk, half));
    return {table(both, 0), table(both, 1)};
  }

  // The A fragment of one of a tile's four k32 steps, for a lane that holds one whole chunk of each row.
  // `fp8_position` orders the input to match.
  static __device__ __forceinline__ uint4 fragment(uint4 low, uint4 high, const Tables (&tables)[2],
                                                   int step) {
    const bool late = step >= 2;
    return {look_up(late ? low.y : low.x, step % 2, tables[0].low),
            look_up(late ? high.y : high.x, step % 2, tables[0].high),
            look_up(late ? low.w : low.z, step % 2, tables[1].low),
            look_up(late ? high.w : high.z, step % 2, tables[1].high)};
  }

 private:
  __device__ __forceinline__ uint32_t scales(uint2 words, int byte) const {
    if constexpr (kFormat == Format::kMxfp4) return exponents_(words, scale_selector(byte));
    const uint32_t shifted =
        P::mul(ptx::cvt_f16x2_e4m3x2(ptx::prmt(words.x, words.y, 0x40 + byte * 0x11)), shifts_);
    // An all-zero block may have any scale, and zero times infinity is NaN.
    return P::bits(__hmin2(P::vector(shifted), P::vector(P::power_of_two(kTop + 1))));
  }

  static __device__ __forceinline__ uint2 table(uint32_t scales, int half) {
    const auto times = [&](float a, float b) {
      return P::mul_by_half(P::bits(__floats2half2_rn(a / kUnit, b / kUnit)), scales, half);
    };
    return {ptx::cvt_e4m3x4_f16x4(times(0, 0.5), times(1, 1.5)),
            ptx::cvt_e4m3x4_f16x4(times(2, 3), times(4, 6))};
  }

  // The low or high four nibbles of `word`.
  static __device__ __forceinline__ uint32_t look_up(uint32_t word, int half, uint2 table) {
    const uint32_t unsigned_codes = word & 0x77777777;
    const uint32_t magnitudes =
        ptx::prmt(table.x, table.y, half ? ptx::high_half(unsigned_codes) : unsigned_codes);
    const uint32_t signs = ptx::prmt(word << 4, word, half ? 0x7362 : 0x5140);
    return ptx::lop3_select(0x80808080, signs, magnitudes);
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
