// Bit moves and conversions on packed registers.
#pragma once

#include <cstdint>

namespace tcgen::ptx {

// Unlike __byte_perm, a selector nibble with bit 3 set replicates the sign of its byte.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The bits of `set` where `mask` has ones and those of `clear` elsewhere. Left to itself, the compiler
// distributes later masks over this and spends more instructions.
__device__ __forceinline__ uint32_t lop3_select(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(set), "r"(clear));
  return result;
}

__device__ __forceinline__ float ex2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float rcp(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// `word >> 16`, on the multiplier's pipe in place of the busier integer one.
__device__ __forceinline__ uint32_t high_half(uint32_t word) { return __dp2a_lo(word, 0x100u, 0u); }

// The next three need sm_89.
__device__ __forceinline__ uint32_t cvt_f16x2_e4m3x2(uint16_t bytes) {
  uint32_t result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(bytes));
  return result;
}

__device__ __forceinline__ uint32_t cvt_e4m3x4_f16x4(uint32_t low, uint32_t high) {
  uint32_t result;
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f16x2 l, %1; cvt.rn.satfinite.e4m3x2.f16x2 h, %2; mov.b32 "
      "%0, {l, h}; }"
      : "=r"(result)
      : "r"(low), "r"(high));
  return result;
}

__device__ __forceinline__ uint32_t cvt_e4m3x4_f32(float a, float b, float c, float d) {
  uint32_t result;
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; "
      "mov.b32 %0, {l, h}; }"
      : "=r"(result)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return result;
}

}  // namespace tcgen::ptx
