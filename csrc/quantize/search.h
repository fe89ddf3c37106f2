// The search for a block's best scale, as jobs in the manner of convert.h. tcgen_ops/ops/search.py is the
// reference.
#pragma once

#include "quantize/convert.h"

#ifdef __CUDA_ARCH__
#define TCGEN_UNROLL_ON_GPU _Pragma("unroll")
#define TCGEN_VECTOR_LOOP
#elif defined(__CUDACC__) || defined(__clang__)
#define TCGEN_UNROLL_ON_GPU
#define TCGEN_VECTOR_LOOP
#else
#define TCGEN_UNROLL_ON_GPU
// GCC would unroll a short loop before it thought of vectorising it.
#define TCGEN_VECTOR_LOOP _Pragma("GCC unroll 1")
#endif

namespace tcgen {

// The nearest E2M1 value, ties to even, with no branch.
TCGEN_INLINE float round_to_e2m1(float value) {
  const float size = fabsf(value), magnitude = size < kE2m1Max ? size : kE2m1Max;
  const float binade = float_of(bits_of(magnitude) & 0x7F800000);
  const float spacer = (binade > 1.0f ? binade : 1.0f) * 0x1p22f;
  return copysignf(magnitude + spacer - spacer, value);
}

// Rounds a block under each scale near the absmax one, and keeps the least |(target - rounded) L|^2.
// With kCoupled, `factor` is the lower-triangular L: columns are rounded from the last to the first, each
// aiming to cancel the errors before it, as in GPTQ. Otherwise it is L's diagonal alone.
template <Format kFormat, bool kCoupled>
struct ScaleSearch {
  static constexpr int kElems = block_elems(kFormat);
  static constexpr int kCandidates = kFormat == Format::kNvfp4 ? 16 : 4;
  static constexpr int kBelow = kFormat == Format::kNvfp4 ? 6 : 2;
  static constexpr int kMinByte = kFormat == Format::kNvfp4 ? 1 : 0;
  static constexpr int kMaxByte = kFormat == Format::kNvfp4 ? 0x7E : 252;
#ifdef __CUDA_ARCH__
  static constexpr int kAtOnce = 1;
#else
  static constexpr int kAtOnce = kCandidates;  // vector lanes
#endif

  uint32_t scale;
  float step;
  float values[kElems];  // on the E2M1 grid

  TCGEN_INLINE ScaleSearch(const float (&target)[kElems], const float* factor, float global_scale) {
    float amax = 0;
    TCGEN_UNROLL_ON_GPU
    for (int i = 0; i < kElems; ++i) amax = fabsf(target[i]) > amax ? fabsf(target[i]) : amax;
    const int plain = absmax_scale(kFormat, amax, global_scale);
    // In units of the absmax step, squares neither overflow nor vanish.
    const float unit = block_step(kFormat, plain, global_scale), unit_scale = decode_scale(kFormat, plain);
    float wanted[kElems], least = 0;
    TCGEN_UNROLL_ON_GPU
    for (int i = 0; i < kElems; ++i) wanted[i] = target[i] / unit;

    for (int first = 0; first < kCandidates; first += kAtOnce) {
      int bytes[kAtOnce];
      float steps[kAtOnce], inverses[kAtOnce], losses[kAtOnce] = {};
      float rounded[kElems][kAtOnce], errors[kElems][kAtOnce];
      TCGEN_VECTOR_LOOP
      for (int c = 0; c < kAtOnce; ++c) {
        // The absmax scale comes first, and so wins ties.
        const int byte = plain + (first + c + kBelow) % kCandidates - kBelow;
        bytes[c] = byte < kMinByte ? kMinByte : byte > kMaxByte ? kMaxByte : byte;
        steps[c] = decode_scale(kFormat, bytes[c]) / unit_scale;
        inverses[c] = 1.0f / steps[c];
      }
      TCGEN_UNROLL_ON_GPU
      for (int i = kElems - 1; i >= 0; --i) {
        const float diagonal = factor[kCoupled ? i * kElems + i : i];
        float carried[kAtOnce] = {};
        if constexpr (kCoupled) {
          TCGEN_UNROLL_ON_GPU
          for (int j = i + 1; j < kElems; ++j) {
            TCGEN_VECTOR_LOOP
            for (int c = 0; c < kAtOnce; ++c) carried[c] += errors[j][c] * factor[j * kElems + i];
          }
        }
        const float to_shift = kCoupled ? 1.0f / diagonal : 0.0f;
        TCGEN_VECTOR_LOOP
        for (int c = 0; c < kAtOnce; ++c) {
          const float aim = kCoupled ? wanted[i] + carried[c] * to_shift : wanted[i];
          rounded[i][c] = round_to_e2m1(aim * inverses[c]);
          errors[i][c] = wanted[i] - rounded[i][c] * steps[c];
          const float cost = (aim - rounded[i][c] * steps[c]) * diagonal;
          losses[c] += cost * cost;
        }
      }
      int best = 0;
      for (int c = 1; c < kAtOnce; ++c) best = losses[c] < losses[best] ? c : best;
      if (first == 0 || losses[best] < least) {
        least = losses[best];
        scale = bytes[best];
        TCGEN_UNROLL_ON_GPU
        for (int i = 0; i < kElems; ++i) values[i] = rounded[i][best];
      }
    }
    step = block_step(kFormat, scale, global_scale);
  }
};

// Quantizes one block of a row-major matrix whose columns matter to differing degrees.
struct SearchJob {
  QuantizeJob operands;
  const float* column_weights;  // square roots of the importances, padded to whole blocks

  TCGEN_INLINE int64_t count() const { return operands.count(); }

  TCGEN_INLINE void operator()(int64_t block) const {
    operands.global_scales ? run<Format::kNvfp4>(block) : run<Format::kMxfp4>(block);
  }

  template <Format kFormat>
  TCGEN_INLINE void run(int64_t block) const {
    constexpr int kElems = block_elems(kFormat);
    const QuantizeJob& job = operands;
    const int64_t row = block / job.blocks_per_row(), first = block % job.blocks_per_row() * kElems;
    float target[kElems], weights[kElems];
    TCGEN_UNROLL_ON_GPU
    for (int i = 0; i < kElems; ++i) {
      target[i] = first + i < job.k ? load_as_float(job.matrix, job.dtype, row * job.k + first + i) : 0;
      weights[i] = column_weights[first + i];
    }
    const ScaleSearch<kFormat, false> best(target, weights, job.global_scales ? job.global_scales[row] : 1);
    job.scales[block] = best.scale;
    TCGEN_UNROLL_ON_GPU
    for (int word = 0; word < kElems / 8; ++word) {
      uint32_t packed = 0;
      TCGEN_UNROLL_ON_GPU
      for (int i = 0; i < 8; ++i) packed |= encode_e2m1(best.values[8 * word + i]) << 4 * i;
      reinterpret_cast<uint32_t*>(job.codes)[block * (kElems / 8) + word] = packed;
    }
  }
};

// Rounds one row of a `[n, block]` matrix whose columns' errors interact.
struct CoupledSearchJob {
  const float* targets;
  int64_t n;
  const float* factor;        // [block][block], with a positive diagonal
  const float* global_scale;  // one value; null means MXFP4
  float* rounded;
  uint8_t* scales;

  TCGEN_INLINE int64_t count() const { return n; }

  TCGEN_INLINE void operator()(int64_t row) const {
    global_scale ? run<Format::kNvfp4>(row) : run<Format::kMxfp4>(row);
  }

  template <Format kFormat>
  TCGEN_INLINE void run(int64_t row) const {
    constexpr int kElems = block_elems(kFormat);
    float target[kElems];
    TCGEN_UNROLL_ON_GPU
    for (int i = 0; i < kElems; ++i) target[i] = targets[row * kElems + i];
    const ScaleSearch<kFormat, true> best(target, factor, global_scale ? *global_scale : 1);
    scales[row] = best.scale;
    TCGEN_UNROLL_ON_GPU
    for (int i = 0; i < kElems; ++i) rounded[row * kElems + i] = best.values[i] * best.step;
  }
};

}  // namespace tcgen
