// AVX2 with FMA and F16C. linear_portable.cpp says what each member does.
#include "cpu/linear_targets.h"

#ifdef __x86_64__
TCGEN_TARGET_BEGIN("avx2,fma,f16c")
#include "cpu/linear_kernel.h"

namespace tcgen::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kFewRows = 4;
  static constexpr int kTileRows = 6;
  using Floats = float __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  using Halves = uint16_t __attribute__((vector_size(16)));

  static TCGEN_CPU_FN Floats splat(float x) { return _mm256_set1_ps(x); }
  static TCGEN_CPU_FN Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static TCGEN_CPU_FN Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static TCGEN_CPU_FN Words zero_extend(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
  static TCGEN_CPU_FN Floats widen_fp16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
  static TCGEN_CPU_FN Halves narrow_fp16(Floats x) {
    return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  }

  static TCGEN_CPU_FN Words load_chunks(const uint8_t* tile, int row, int chunk) {
    const uint8_t* first = tile + chunk_offset(row, chunk);  // the pair shares its swizzle
    return (Words)_mm256_set_m128i(load<__m128i>(first + kRowBytes), load<__m128i>(first));
  }

  // Leaves the four low half-words before the four high ones, which the interleaving in `decode` undoes.
  static TCGEN_CPU_FN void transpose(const Words* in, Words* out) {
    const __m256i a = (__m256i)in[0], b = (__m256i)in[1], c = (__m256i)in[2], d = (__m256i)in[3];
    const __m256i ab_low = _mm256_unpacklo_epi16(a, b), ab_high = _mm256_unpackhi_epi16(a, b);
    const __m256i cd_low = _mm256_unpacklo_epi16(c, d), cd_high = _mm256_unpackhi_epi16(c, d);
    out[0] = (Words)_mm256_unpacklo_epi32(ab_low, cd_low);
    out[1] = (Words)_mm256_unpackhi_epi32(ab_low, cd_low);
    out[2] = (Words)_mm256_unpacklo_epi32(ab_high, cd_high);
    out[3] = (Words)_mm256_unpackhi_epi32(ab_high, cd_high);
  }

  // Looks up both bytes of each code's bf16 form, 32 codes at a time.
  static TCGEN_CPU_FN void decode(Words codes, Floats* values) {
    const __m256i high_bytes =
        _mm256_setr_epi64x(0x404040403F3F3F00, 0xC0C0C0C0BFBFBF80, 0x404040403F3F3F00, 0xC0C0C0C0BFBFBF80);
    const __m256i low_bytes = _mm256_set1_epi64x(0xC0804000C0800000);
    TCGEN_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const __m256i nibbles = (__m256i)(codes >> 4 * odd & 0x0F0F0F0F);
      const __m256i low = _mm256_shuffle_epi8(low_bytes, nibbles),
                    high = _mm256_shuffle_epi8(high_bytes, nibbles);
      const Words first = (Words)_mm256_unpacklo_epi8(low, high),
                  second = (Words)_mm256_unpackhi_epi8(low, high);
      values[odd] = (Floats)(first << 16);
      values[odd + 2] = (Floats)(first & 0xFFFF0000);
      values[odd + 4] = (Floats)(second << 16);
      values[odd + 6] = (Floats)(second & 0xFFFF0000);
    }
  }

  static TCGEN_CPU_FN void lanes_to_rows(const float* sums, Floats* ordered) {
    TCGEN_UNROLL
    for (int i = 0; i < 4; ++i, ++sums) {
      ordered[i] = Floats{sums[0], sums[4], sums[8], sums[12], sums[16], sums[20], sums[24], sums[28]};
    }
  }
};

}  // namespace
}  // namespace tcgen::cpu
TCGEN_TARGET_END

void tcgen::cpu::linear_avx2(const Problem& problem, ParallelFor parallel_for) {
  run<Avx2>(problem, parallel_for);
}
#endif
