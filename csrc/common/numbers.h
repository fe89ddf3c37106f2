// Scalar conversions that the CPU and the GPU share. Each gives the bits of tcgen_ops/formats.py.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "common/problem.h"

#ifdef __CUDACC__
#define TCGEN_INLINE __host__ __device__ __forceinline__
#else
#define TCGEN_INLINE inline
#endif

namespace tcgen {

inline constexpr float kE2m1Max = 6.0f;
inline constexpr float kE4m3Max = 448.0f;

TCGEN_INLINE uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<uint32_t>(value);
#endif
}

TCGEN_INLINE float float_of(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

// The finite magnitudes of a small float with kMantissa fraction bits and exponent bias kBias.
template <int kMantissa, int kBias>
struct SmallFloat {
  static constexpr int kShift = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127u - kBias) << 23;
  static constexpr uint32_t kMinNormal = kRebias + (1u << 23);

  static TCGEN_INLINE float decode(uint32_t code) {
    const float normal = float_of((code << kShift) + kRebias);
    return code >> kMantissa ? normal : 2 * normal - float_of(kMinNormal);
  }

  // Nearest, ties to even. The caller keeps `magnitude` in range.
  static TCGEN_INLINE uint32_t encode(float magnitude) {
    const uint32_t bits = bits_of(magnitude);
    // Adding a number whose last place is the subnormal spacing makes the FPU do the rounding.
    constexpr uint32_t kSpacer = kMinNormal + (kShift << 23);
    const uint32_t subnormal = bits_of(magnitude + float_of(kSpacer)) - kSpacer;
    const uint32_t normal = (bits - kRebias + (1u << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
    return bits < kMinNormal ? subnormal : normal;
  }
};

using E2m1 = SmallFloat<1, 1>;
using E4m3 = SmallFloat<3, 7>;

TCGEN_INLINE float decode_e2m1(uint32_t code) {
  return float_of(bits_of(E2m1::decode(code & 7)) | (code & 8) << 28);
}

// As cvt.rn.satfinite: ties to even, saturating, NaN to +6.
TCGEN_INLINE uint32_t encode_e2m1(float value) {
  const float magnitude = fabsf(value);
  const uint32_t sign = value == value ? bits_of(value) >> 28 & 8 : 0;
  return E2m1::encode(magnitude < kE2m1Max ? magnitude : kE2m1Max) | sign;
}

TCGEN_INLINE float decode_scale(Format format, uint32_t byte) {
  return format == Format::kNvfp4 ? E4m3::decode(byte) : float_of(byte ? byte << 23 : 1u << 22);
}

// What a code of 1.0 is worth in a block with this scale byte.
TCGEN_INLINE float block_step(Format format, uint32_t byte, float tensor_scale, bool divides = true) {
  const float scale = decode_scale(format, byte);
  return divides ? scale / tensor_scale : scale * tensor_scale;
}

// The scale byte that puts a block's largest magnitude at the top of the E2M1 range.
TCGEN_INLINE uint32_t absmax_scale(Format format, float block_amax, float global_scale) {
  if (format == Format::kNvfp4) {
    const float scale = block_amax * (global_scale * float(1.0 / kE2m1Max));
    return E4m3::encode(fminf(fmaxf(scale, 0x1p-9f), kE4m3Max));
  }
  const int byte = int((bits_of(block_amax) + (1u << 21)) >> 23) - 2;
  return byte < 0 ? 0 : byte > 252 ? 252 : byte;
}

TCGEN_INLINE float load_as_float(const void* data, Dtype dtype, int64_t index) {
  if (dtype == Dtype::kFp32) return static_cast<const float*>(data)[index];
  const uint32_t bits = static_cast<const uint16_t*>(data)[index];
  if (dtype == Dtype::kBf16) return float_of(bits << 16);
  const uint32_t code = bits & 0x7FFF;
  const uint32_t magnitude =
      code < 0x7C00 ? bits_of(SmallFloat<10, 15>::decode(code)) : code << 13 | 0x7F800000;
  return float_of(magnitude | (bits & 0x8000) << 16);
}

// The bits of `value` rounded to bf16 or fp16.
TCGEN_INLINE uint16_t narrow(float value, Dtype dtype) {
  const uint32_t bits = bits_of(value);
  if (value != value) return 0x7FFF;
  if (dtype == Dtype::kBf16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return SmallFloat<10, 15>::encode(fminf(fabsf(value), 65536.0f)) | (bits >> 16 & 0x8000);
}

TCGEN_INLINE void store_float(void* data, Dtype dtype, int64_t index, float value) {
  if (dtype == Dtype::kFp32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = narrow(value, dtype);
  }
}

}  // namespace tcgen
