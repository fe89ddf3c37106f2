// The compiler's own 128-bit vectors: NEON on Arm, SSSE3 on x86, scalars at worst.
#include <utility>

#include "cpu/linear_targets.h"

#ifdef __x86_64__
TCGEN_TARGET_BEGIN("ssse3")
#endif
#include "cpu/linear_kernel.h"

namespace tcgen::cpu {
namespace {

using Bytes = uint8_t __attribute__((vector_size(16)));
using Shorts = uint16_t __attribute__((vector_size(16)));

TCGEN_CPU_FN Bytes look_up(Bytes table, Bytes indices) {
#if defined(__x86_64__)
  return (Bytes)_mm_shuffle_epi8((__m128i)table, (__m128i)indices);
#elif defined(__aarch64__)
  return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  for (int i = 0; i < 16; ++i) indices[i] = table[indices[i]];
  return indices;
#endif
}

template <int kHalf, class Vector, size_t... kLane>
TCGEN_CPU_FN Vector zip(Vector a, Vector b, std::index_sequence<kLane...>) {
  return Vector{(kLane % 2 ? b : a)[(kHalf * sizeof...(kLane) + kLane) / 2]...};
}

// The elements of one half of `a` and of `b`, in turns. Compilers make one instruction of it.
template <int kHalf, class Vector>
TCGEN_CPU_FN Vector zip(Vector a, Vector b) {
  return zip<kHalf>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>{});
}

struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kFewRows = 3;   // up to here decoded weights are not worth storing
  static constexpr int kTileRows = 5;  // twice this many sums stay in registers
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Halves = uint16_t __attribute__((vector_size(8)));

  static TCGEN_CPU_FN Floats splat(float x) { return Floats{x, x, x, x}; }
  static TCGEN_CPU_FN Floats min(Floats a, Floats b) { return a < b ? a : b; }
  static TCGEN_CPU_FN Words zero_extend(Halves x) { return __builtin_convertvector(x, Words); }

  static TCGEN_CPU_FN Floats fma(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
  }

  static TCGEN_CPU_FN Floats widen_fp16(Halves x) {
    uint16_t bits[kLanes];
    store(bits, x);
    Floats wide = {};
    for (int i = 0; i < kLanes; ++i) wide[i] = load_as_float(bits, Dtype::kFp16, i);
    return wide;
  }

  static TCGEN_CPU_FN Halves narrow_fp16(Floats x) {
    Halves bits = {};
    for (int i = 0; i < kLanes; ++i) bits[i] = narrow(x[i], Dtype::kFp16);
    return bits;
  }

  // One chunk of each of kLanes / 4 consecutive rows.
  static TCGEN_CPU_FN Words load_chunks(const uint8_t* tile, int row, int chunk) {
    return load<Words>(tile + chunk_offset(row, chunk));
  }

  // Within each 128 bits, out[i] holds word i of each input, in the order that `decode` wants: here the four
  // low half-words before the four high ones.
  static TCGEN_CPU_FN void transpose(const Words* in, Words* out) {
    const Shorts a = (Shorts)in[0], b = (Shorts)in[1], c = (Shorts)in[2], d = (Shorts)in[3];
    const Words ab[2] = {(Words)zip<0>(a, b), (Words)zip<1>(a, b)};
    const Words cd[2] = {(Words)zip<0>(c, d), (Words)zip<1>(c, d)};
    TCGEN_UNROLL
    for (int i = 0; i < 2; ++i) out[2 * i] = zip<0>(ab[i], cd[i]), out[2 * i + 1] = zip<1>(ab[i], cd[i]);
  }

  // values[i] is nibble i of each lane's word. Both bytes of each code's bf16 form are looked up.
  static TCGEN_CPU_FN void decode(Words codes, Floats* values) {
    const Bytes high_bytes = (Bytes)Words{0x3F3F3F00, 0x40404040, 0xBFBFBF80, 0xC0C0C0C0};
    const Bytes low_bytes = (Bytes)Words{0xC0800000, 0xC0804000, 0xC0800000, 0xC0804000};
    TCGEN_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const Bytes nibbles = (Bytes)(codes >> 4 * odd & 0x0F0F0F0F);
      const Bytes low = look_up(low_bytes, nibbles), high = look_up(high_bytes, nibbles);
      const Words first = (Words)zip<0>(low, high), second = (Words)zip<1>(low, high);
      values[odd] = (Floats)(first << 16);
      values[odd + 2] = (Floats)(first & 0xFFFF0000);
      values[odd + 4] = (Floats)(second << 16);
      values[odd + 6] = (Floats)(second & 0xFFFF0000);
    }
  }

  // Puts a group's 32 sums in the order of their weight rows.
  static TCGEN_CPU_FN void lanes_to_rows(const float* sums, Floats* ordered) {
    TCGEN_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float* first = sums + i % 2 * 16 + i / 2;
      ordered[i] = Floats{first[0], first[4], first[8], first[12]};
    }
  }
};

}  // namespace
}  // namespace tcgen::cpu
#ifdef __x86_64__
TCGEN_TARGET_END
#endif

void tcgen::cpu::linear_portable(const Problem& problem, ParallelFor parallel_for) {
  run<Portable>(problem, parallel_for);
}
