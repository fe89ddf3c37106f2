// The compiler's own 128-bit vectors: NEON on Arm, SSE2 on x86, scalars at worst.
#include "cpu/linear_kernel.h"

namespace tcgen::cpu {
namespace {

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

  // Within each 128 bits, out[i][j] = in[j][i].
  static TCGEN_CPU_FN void transpose(const Words* in, Words* out) {
    TCGEN_UNROLL
    for (int i = 0; i < 4; ++i) out[i] = Words{in[0][i], in[1][i], in[2][i], in[3][i]};
  }

  // values[i] is nibble i of each lane.
  static TCGEN_CPU_FN void decode(Words codes, Floats* values) {
    TCGEN_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Words top = codes << (28 - 4 * i);
      const Floats magnitude = fix_subnormals<Portable>((Floats)((top >> 6 & 7 << 22) + (126 << 23)), 1.0f);
      values[i] = (Floats)((Words)magnitude | (top & 1u << 31));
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

void linear_portable(const Problem& problem, ParallelFor parallel_for) {
  run<Portable>(problem, parallel_for);
}

}  // namespace tcgen::cpu
