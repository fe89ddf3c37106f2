// Warp-level matrix products with fp32 sums: d[16 x 8] += a[16 x k] * b[k x 8].
#pragma once

#include "common/problem.h"

namespace tcgen::ptx {

#define TCGEN_MMA(shape_and_types)                                                                           \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

__device__ __forceinline__ void mma_m16n8k8_f16(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(b));
}

template <Dtype kDtype>
__device__ __forceinline__ void mma_m16n8k16(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kDtype == Dtype::kBf16) {
    TCGEN_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    TCGEN_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  }
#else
  if constexpr (kDtype == Dtype::kBf16) __trap();  // sm_75 has no bf16, and dispatch knows it
  mma_m16n8k8_f16(d, a.x, a.y, b0);
  mma_m16n8k8_f16(d, a.z, a.w, b1);
#endif
}

__device__ __forceinline__ void mma_m16n8k32_e4m3(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
  TCGEN_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
}

#undef TCGEN_MMA

}  // namespace tcgen::ptx
