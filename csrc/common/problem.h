// What a GEMM is given: pointers and sizes, with no torch type.
#pragma once

#include <cstdint>

#include "common/layout.h"

namespace tcgen {

enum class Dtype { kBf16, kFp16, kFp32 };

TCGEN_SHARED_FN int dtype_bytes(Dtype dtype) { return dtype == Dtype::kFp32 ? 4 : 2; }

struct Weights {
  const uint8_t* tiles;
  const RowInfo* rows;
  Format format;
  int n;
  int k_tiles;

  TCGEN_SHARED_FN int groups() const { return ceil_div(n, kGroupRows); }
};

enum Activation : uint8_t { kNoActivation, kSilu, kGelu, kGeluTanh };

// out[m, n] = x[m, k] * weights^T + bias. `x`, `bias` and `out` share `dtype`; `out` is contiguous.
// On a GPU `x` and its rows are 16-byte aligned and k is a multiple of 8.
struct Problem {
  Weights weights;
  const void* x;
  int64_t x_stride;  // in elements
  const void* bias;  // may be null
  void* out;
  Dtype dtype;
  int m;
  int k;
  // A grouped problem (GPU only) has `experts` stacked weights and biases, and rows
  // offsets[e] ... offsets[e + 1] - 1 of `x` belong to expert e. Otherwise `offsets` is null.
  const int* offsets = nullptr;
  int experts = 1;
  // The rounded result is added to `out`, as to a residual. For a GPU, no experts and n a multiple of 8.
  bool accumulate = false;
  // If set, `out` is gate(first half) * second half of the rounded result. For a GPU and n a multiple of 64.
  Activation gate = kNoActivation;

  TCGEN_SHARED_FN int outputs() const { return gate ? weights.n / 2 : weights.n; }
};

}  // namespace tcgen
