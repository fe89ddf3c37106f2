// Warpgroup matrix products (sm_90a): d[64 x kN] += a[64 x k] * b[k x kN], `a` in registers, `b` in shared
// memory.
#pragma once

#include "common/problem.h"

namespace tcgen::ptx {

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wait.
template <int kBlocks>
__device__ __forceinline__ void pin(float (&d)[kBlocks][4]) {
#pragma unroll
  for (int i = 0; i < kBlocks; ++i)
    asm volatile("" : "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])::"memory");
}

// Keeps the compiler from sinking the computation of operands below a fence.
__device__ __forceinline__ void pin(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// A descriptor's address field, which counts 16 bytes.
constexpr uint32_t wgmma_start(uint32_t address) { return (address & 0x3FFFF) >> 4; }

// Describes K-major rows of 128 bytes under the 128-byte swizzle, which leaves the leading offset unused.
constexpr uint64_t wgmma_descriptor(uint32_t start) {
  constexpr uint64_t kBytesPer8Rows = 1024, kSwizzle128 = 1;
  return start | kBytesPer8Rows >> 4 << 32 | kSwizzle128 << 62;
}

// Describes a transposed operand: for each k, rows of 64 values along N, in panels `panel_bytes` apart.
constexpr uint64_t wgmma_transposed_descriptor(uint32_t start, uint32_t panel_bytes) {
  return wgmma_descriptor(start | panel_bytes >> 4 << 16);
}

enum class Operand { kBf16, kFp16, kE4m3 };

// Inline assembly needs each width's register list spelled out.
// clang-format off
#define TCGEN_D4(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define TCGEN_D8(i) TCGEN_D4(i), TCGEN_D4(i + 1)
#define TCGEN_TEXT16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TCGEN_TEXT32 TCGEN_TEXT16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TCGEN_TEXT48 TCGEN_TEXT32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TCGEN_TEXT64 TCGEN_TEXT48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TCGEN_TEXT80 TCGEN_TEXT64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TCGEN_TEXT96 TCGEN_TEXT80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TCGEN_TEXT112 TCGEN_TEXT96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TCGEN_TEXT128 TCGEN_TEXT112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TCGEN_TEXT144 TCGEN_TEXT128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TCGEN_TEXT160 TCGEN_TEXT144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TCGEN_TEXT176 TCGEN_TEXT160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TCGEN_TEXT192 TCGEN_TEXT176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TCGEN_TEXT208 TCGEN_TEXT192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define TCGEN_TEXT224 TCGEN_TEXT208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TCGEN_TEXT240 TCGEN_TEXT224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define TCGEN_TEXT256 TCGEN_TEXT240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define TCGEN_SUMS16 TCGEN_D8(0)
#define TCGEN_SUMS32 TCGEN_SUMS16, TCGEN_D8(2)
#define TCGEN_SUMS48 TCGEN_SUMS32, TCGEN_D8(4)
#define TCGEN_SUMS64 TCGEN_SUMS48, TCGEN_D8(6)
#define TCGEN_SUMS80 TCGEN_SUMS64, TCGEN_D8(8)
#define TCGEN_SUMS96 TCGEN_SUMS80, TCGEN_D8(10)
#define TCGEN_SUMS112 TCGEN_SUMS96, TCGEN_D8(12)
#define TCGEN_SUMS128 TCGEN_SUMS112, TCGEN_D8(14)
#define TCGEN_SUMS144 TCGEN_SUMS128, TCGEN_D8(16)
#define TCGEN_SUMS160 TCGEN_SUMS144, TCGEN_D8(18)
#define TCGEN_SUMS176 TCGEN_SUMS160, TCGEN_D8(20)
#define TCGEN_SUMS192 TCGEN_SUMS176, TCGEN_D8(22)
#define TCGEN_SUMS208 TCGEN_SUMS192, TCGEN_D8(24)
#define TCGEN_SUMS224 TCGEN_SUMS208, TCGEN_D8(26)
#define TCGEN_SUMS240 TCGEN_SUMS224, TCGEN_D8(28)
#define TCGEN_SUMS256 TCGEN_SUMS240, TCGEN_D8(30)
#define TCGEN_ISSUE(n, types, inputs, options)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" TCGEN_TEXT##n "}, " inputs options \
               : TCGEN_SUMS##n : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define TCGEN_ISSUE16(n, types, inputs)                               \
  {                                                                   \
    if constexpr (kTransposed) TCGEN_ISSUE(n, types, inputs, ", 1, 1, 1, 1;"); \
    else TCGEN_ISSUE(n, types, inputs, ", 1, 1, 1, 0;");              \
  }
#define TCGEN_WGMMA(n, inputs)                                                                            \
  template <Operand kOperand, bool kTransposed = false>                                                   \
  __device__ __forceinline__ void wgmma(float (&d)[n / 8][4], uint4 a, uint64_t b) {                      \
    if constexpr (kOperand == Operand::kBf16) TCGEN_ISSUE16(n, "k16.f32.bf16.bf16", inputs)               \
    if constexpr (kOperand == Operand::kFp16) TCGEN_ISSUE16(n, "k16.f32.f16.f16", inputs)                 \
    if constexpr (kOperand == Operand::kE4m3) TCGEN_ISSUE(n, "k32.f32.e4m3.e4m3", inputs, ", 1, 1, 1;");    \
  }
TCGEN_WGMMA(32, "{%16, %17, %18, %19}, %20")
TCGEN_WGMMA(48, "{%24, %25, %26, %27}, %28")
TCGEN_WGMMA(64, "{%32, %33, %34, %35}, %36")
TCGEN_WGMMA(80, "{%40, %41, %42, %43}, %44")
TCGEN_WGMMA(96, "{%48, %49, %50, %51}, %52")
TCGEN_WGMMA(112, "{%56, %57, %58, %59}, %60")
TCGEN_WGMMA(128, "{%64, %65, %66, %67}, %68")
TCGEN_WGMMA(144, "{%72, %73, %74, %75}, %76")
TCGEN_WGMMA(160, "{%80, %81, %82, %83}, %84")
TCGEN_WGMMA(176, "{%88, %89, %90, %91}, %92")
TCGEN_WGMMA(192, "{%96, %97, %98, %99}, %100")
TCGEN_WGMMA(208, "{%104, %105, %106, %107}, %108")
TCGEN_WGMMA(224, "{%112, %113, %114, %115}, %116")
TCGEN_WGMMA(240, "{%120, %121, %122, %123}, %124")
TCGEN_WGMMA(256, "{%128, %129, %130, %131}, %132")

// With `a` in shared memory too.
#define TCGEN_ISSUE_SHARED(types)                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" TCGEN_TEXT64 "}, %32, %33, 1, 1, 1, 0, 0;" \
               : TCGEN_SUMS64 : "l"(a), "l"(b))
template <Operand kOperand>
__device__ __forceinline__ void wgmma(float (&d)[8][4], uint64_t a, uint64_t b) {
  static_assert(kOperand != Operand::kE4m3);
  if constexpr (kOperand == Operand::kBf16) TCGEN_ISSUE_SHARED("bf16.bf16");
  else TCGEN_ISSUE_SHARED("f16.f16");
}
// clang-format on

}  // namespace tcgen::ptx
