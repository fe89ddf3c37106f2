// Blackwell's warp-level FP4 instructions: those that round inputs, and the MMA of sm_120 and sm_121.
#pragma once

#include "common/layout.h"

namespace tcgen::ptx {

// The greater magnitude in each half of two pairs of 16-bit floats, or NaN. The signs mean nothing.
template <bool kBf16>
__device__ __forceinline__ uint32_t max_abs_x2(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (kBf16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

// Nibble i of the result is the code nearest to v[i].
__device__ __forceinline__ uint32_t cvt_e2m1x8(const float (&v)[8]) {
  uint32_t codes;
  asm("{ .reg .b8 b0, b1, b2, b3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;\n"
      "mov.b32 %0, {b0, b1, b2, b3}; }"
      : "=r"(codes)
      : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
  return codes;
}

#define TCGEN_MMA(vector, scale_type)                                                                        \
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::" vector                      \
      ".f32.e2m1.e2m1.f32." scale_type                                                                       \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {%12, %13}, %11, {%12, %14};"   \
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                                                           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales), "h"(byte), \
        "h"(a_thread), "h"(b_thread))

// d[16 x 8] += a[16 x 64] * b[64 x 8]. Row m of `a` takes its scales from lane 4 (m % 8) + 2 a_thread + m /
// 8, column n of `b` from lane 4 n + b_thread, both from `byte` on. The three selectors must fold to
// constants.
template <Format kFormat>
__device__ __forceinline__ void mma_m16n8k64_e2m1(float4& d, uint4 a, uint2 b, uint32_t a_scales,
                                                  uint32_t b_scales, uint16_t byte, uint16_t a_thread,
                                                  uint16_t b_thread) {
  if constexpr (kFormat == Format::kNvfp4) {
    TCGEN_MMA("4X", "ue4m3");
  } else {
    TCGEN_MMA("2X", "ue8m0");
  }
}

#undef TCGEN_MMA

}  // namespace tcgen::ptx
