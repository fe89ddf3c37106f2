// The 8-bit layers of mixed-precision checkpoints. They stay row-major, as files hold them.
#pragma once

#include "quantize/convert.h"

namespace tcgen {

// weight[row][i] = E4M3 codes[row][i] * scales[row][i / block]
struct Fp8Weights {
  const uint8_t* codes;
  const float* scales;
  int n, k, block;

  TCGEN_INLINE float scale(int row, int i) const {
    return scales[int64_t{row} * ceil_div(k, block) + i / block];
  }
};

// A job as in quantize/convert.h: decodes 8 consecutive weights of one row into a row-major matrix.
struct DequantizeFp8Job {
  Fp8Weights weights;
  void* matrix;
  Dtype dtype;

  TCGEN_INLINE int64_t count() const { return int64_t{weights.n} * ceil_div(weights.k, 8); }

  TCGEN_INLINE void operator()(int64_t index) const {
    const int k = weights.k, row = index / ceil_div(k, 8), first = index % ceil_div(k, 8) * 8;
    if (k % 8 == 0 && weights.block % 8 == 0) {
      const uint64_t codes = reinterpret_cast<const uint64_t*>(weights.codes)[index];
      const float scale = weights.scale(row, first);
      float values[8];
      for (int i = 0; i < 8; ++i) values[i] = decode(codes >> 8 * i) * scale;
      return store_run(matrix, dtype, index, values);
    }
    for (int i = first; i < first + 8 && i < k; ++i) {
      const int64_t at = int64_t{row} * k + i;
      store_float(matrix, dtype, at, decode(weights.codes[at]) * weights.scale(row, i));
    }
  }

  static TCGEN_INLINE float decode(uint32_t code) {
    return float_of(bits_of(E4m3::decode(code & 0x7F)) | (code & 0x80) << 24);
  }
};

// out[m, n] = x[m, k] * weights^T + bias, in bf16 or fp16. All are contiguous and 16-byte aligned.
struct Fp8Problem {
  static constexpr int kMaxRows = 32;
  static constexpr int kStepK = 64;  // k and the block are multiples of it

  Fp8Weights weights;
  const void* x;
  const void* bias;  // may be null
  void* out;
  Dtype dtype;
  int m;
};

namespace cuda {

void run_fp8_weights(const Fp8Problem& problem, void* stream);

}  // namespace cuda
}  // namespace tcgen
