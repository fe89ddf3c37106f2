// AVX-512, shared by the files that multiply in fp32 and in bf16. linear_portable.cpp says what each member
// does.
#pragma once

#include "cpu/linear_kernel.h"

namespace tcgen::cpu {
namespace {

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kFewRows = 6;
  static constexpr int kTileRows = 12;
  using Floats = float __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  using Halves = uint16_t __attribute__((vector_size(32)));

  static TCGEN_CPU_FN Floats splat(float x) { return _mm512_set1_ps(x); }
  static TCGEN_CPU_FN Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static TCGEN_CPU_FN Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static TCGEN_CPU_FN Words zero_extend(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
  static TCGEN_CPU_FN Floats widen_fp16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
  static TCGEN_CPU_FN Halves narrow_fp16(Floats x) {
    return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  }

  static TCGEN_CPU_FN Words load_chunks(const uint8_t* tile, int row, int chunk) {
    const uint8_t* first = tile + chunk_offset(row, chunk);  // each pair shares its swizzle
    const uint8_t* third = tile + chunk_offset(row + 2, chunk);
    __m512i chunks = _mm512_castsi128_si512(load<__m128i>(first));
    chunks = _mm512_inserti32x4(chunks, load<__m128i>(first + kRowBytes), 1);
    chunks = _mm512_inserti32x4(chunks, load<__m128i>(third), 2);
    return (Words)_mm512_inserti32x4(chunks, load<__m128i>(third + kRowBytes), 3);
  }

  static TCGEN_CPU_FN void transpose(const Words* in, Words* out) {
    const __m512i a = (__m512i)in[0], b = (__m512i)in[1], c = (__m512i)in[2], d = (__m512i)in[3];
    const __m512i ab_low = _mm512_unpacklo_epi32(a, b), ab_high = _mm512_unpackhi_epi32(a, b);
    const __m512i cd_low = _mm512_unpacklo_epi32(c, d), cd_high = _mm512_unpackhi_epi32(c, d);
    out[0] = (Words)_mm512_unpacklo_epi64(ab_low, cd_low);
    out[1] = (Words)_mm512_unpackhi_epi64(ab_low, cd_low);
    out[2] = (Words)_mm512_unpacklo_epi64(ab_high, cd_high);
    out[3] = (Words)_mm512_unpackhi_epi64(ab_high, cd_high);
  }

  // One register holds all 16 values, and a permutation reads only the low four bits of its index.
  static TCGEN_CPU_FN void decode(Words codes, Floats* values) {
    const Floats table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    TCGEN_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = _mm512_permutexvar_ps((__m512i)(codes >> 4 * i), table);
  }

  static TCGEN_CPU_FN void lanes_to_rows(const float* sums, Floats* ordered) {
    const Words lanes = {0, 4, 8, 12, 16, 20, 24, 28, 1, 5, 9, 13, 17, 21, 25, 29};
    const Floats low = load<Floats>(sums), high = load<Floats>(sums + kLanes);
    ordered[0] = _mm512_permutex2var_ps(low, (__m512i)lanes, high);
    ordered[1] = _mm512_permutex2var_ps(low, (__m512i)(lanes + 2), high);
  }
};

}  // namespace
}  // namespace tcgen::cpu
