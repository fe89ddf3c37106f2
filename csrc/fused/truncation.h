// Top-k and top-p over the scores of a step. tcgen_ops/ops/sampling.py states the result.
#pragma once

namespace tcgen::cuda {

inline constexpr int kTokenBits = 23;

struct Truncation {
  const float* scores;  // [rows, width]; a token's number fits in kTokenBits
  float* out;
  int rows, width;
  int top_k;     // 0 keeps all
  double top_p;  // 1 keeps all
};

void truncate(const Truncation& truncation, void* stream);

}  // namespace tcgen::cuda
