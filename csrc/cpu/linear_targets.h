// One entry point for each instruction set. Each lives in a file that includes linear_kernel.h between
// TCGEN_TARGET_BEGIN and TCGEN_TARGET_END, so the build needs no flags and the rest runs on any CPU.
#pragma once

// All that the kernel uses is included here, before a target applies: the linker keeps one copy of each
// inline function, and that must not be the AVX-512 one.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "common/numbers.h"
#include "cpu/linear.h"

#ifdef __x86_64__
// GCC 12 warns of its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TCGEN_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TCGEN_TARGET_BEGIN(features) \
  TCGEN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TCGEN_TARGET_END TCGEN_PRAGMA(clang attribute pop)
#else
#define TCGEN_TARGET_BEGIN(features) TCGEN_PRAGMA(GCC push_options) TCGEN_PRAGMA(GCC target(features))
#define TCGEN_TARGET_END TCGEN_PRAGMA(GCC pop_options)
#endif
#define TCGEN_CPU_FN inline __attribute__((always_inline))
#define TCGEN_UNROLL TCGEN_PRAGMA(GCC unroll 16)

namespace tcgen::cpu {

void linear_portable(const Problem& problem, ParallelFor parallel_for);
void linear_avx2(const Problem& problem, ParallelFor parallel_for);
void linear_avx512(const Problem& problem, ParallelFor parallel_for);
void linear_avx512_bf16(const Problem& problem, ParallelFor parallel_for);
void linear_amx(const Problem& problem, ParallelFor parallel_for);

// This thread's scratch memory, aligned to a cache line and valid until its next call.
float* scratch(size_t floats);

}  // namespace tcgen::cpu
