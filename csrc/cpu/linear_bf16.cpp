// Many rows of bf16 on the bf16 multipliers of AVX-512 and AMX. Products are exact and sums are fp32, but
// both units read subnormal numbers (below 1.2e-38) as zero, as they do for nn.Linear.
#include "cpu/linear_targets.h"

#ifdef __x86_64__
TCGEN_TARGET_BEGIN("avx512f,avx512bw,avx512bf16,amx-tile,amx-bf16")
#include "cpu/linear_avx512.h"

namespace tcgen::cpu {
namespace {

struct Bf16Cells {
  static constexpr int kPerCell = 2;
  static TCGEN_CPU_FN Avx512::Floats dot(const float* x, Avx512::Floats w, Avx512::Floats sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(load<int32_t>(x)), (__m512bh)w);
  }
};

// Tiles are 16 x 16 cells. 0 to 3 hold a 32 x 32 square of sums, 4 and 5 its inputs, 6 and 7 its weights.
struct AmxEngine {
  static constexpr int kPerCell = 2;
  static constexpr int kMaxRows = 512;  // their inputs and sums fill half of a 2 MB L2 cache
  static constexpr int kRowMultiple = 16;

  AmxEngine() {
    struct Config {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    alignas(64) static constexpr Config kConfig{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&kConfig);
  }
  ~AmxEngine() { _tile_release(); }

  template <bool kBothHalves>
  static TCGEN_CPU_FN void multiply_square(const float* x, const float* strip, int cells, float* sums) {
    constexpr long kLaneBytes = kGroupRows * sizeof(float), kInputBytes = kInputStride * sizeof(float);
    float* lower_sums = sums + 16 * kGroupRows;
    _tile_loadd(0, sums, kLaneBytes);
    _tile_loadd(1, sums + 16, kLaneBytes);
    if constexpr (kBothHalves) {
      _tile_loadd(2, lower_sums, kLaneBytes);
      _tile_loadd(3, lower_sums + 16, kLaneBytes);
    }
    for (int cell = 0; cell < cells; cell += 16) {
      // The streaming hint keeps the inputs from pushing the strip out of the L1 cache.
      _tile_stream_loadd(4, x + cell, kInputBytes);
      _tile_loadd(6, strip + cell * kGroupRows, kLaneBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, strip + cell * kGroupRows + 16, kLaneBytes);
      _tile_dpbf16ps(1, 4, 7);
      if constexpr (kBothHalves) {
        _tile_stream_loadd(5, x + 16 * kInputStride + cell, kInputBytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
    }
    _tile_stored(0, sums, kLaneBytes);
    _tile_stored(1, sums + 16, kLaneBytes);
    if constexpr (kBothHalves) {
      _tile_stored(2, lower_sums, kLaneBytes);
      _tile_stored(3, lower_sums + 16, kLaneBytes);
    }
  }

  void multiply(const float* x, int rows, const float* strip, int cells, float* sums) const {
    // GCC's tile loads do not tell the optimizer that they read memory.
    asm volatile("" ::: "memory");
    int row = 0;
    for (; row + 16 < rows; row += 32)
      multiply_square<true>(x + row * kInputStride, strip, cells, sums + row * kGroupRows);
    if (row < rows) multiply_square<false>(x + row * kInputStride, strip, cells, sums + row * kGroupRows);
    asm volatile("" ::: "memory");
  }
};

}  // namespace
}  // namespace tcgen::cpu
TCGEN_TARGET_END

namespace tcgen::cpu {

void linear_avx512_bf16(const Problem& problem, ParallelFor parallel_for) {
  if (problem.dtype != Dtype::kBf16 || problem.m <= Avx512::kFewRows)
    return linear_avx512(problem, parallel_for);
  run_many_rows<Avx512, VectorEngine<Avx512, Bf16Cells>>(problem, parallel_for);
}

void linear_amx(const Problem& problem, ParallelFor parallel_for) {
  if (problem.dtype != Dtype::kBf16 || problem.m <= Avx512::kFewRows)
    return linear_avx512(problem, parallel_for);
  run_many_rows<Avx512, AmxEngine>(problem, parallel_for);
}

}  // namespace tcgen::cpu
#endif
