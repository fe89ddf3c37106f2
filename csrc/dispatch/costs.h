// What the cost models share. Their constants were fitted to timings on an H100 and an H200
// (benchmarks/plans.py), and are carried to other cards by clock, bandwidth and tensor rate.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/schedule.h"
#include "dispatch/plan.h"
#include "gemm/sizes.h"

namespace tcgen {

// The time of two things that overlap, but never perfectly.
inline float overlapped(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

inline float ceil_ratio(float a, float b) { return std::ceil(a / b); }

// A shape on a card. A grouped problem counts as if its rows were routed at random.
struct Load {
  float experts;      // that get any row
  float rows_each;    // of each of those, at the upper end
  float memory_us;    // to move weights, input and output once
  float rounding_us;  // of the input to E4M3

  Load(const Card& card, const Shape& shape) : experts(1), rows_each(shape.m) {
    constexpr float kMemoryEfficiency = 0.93f;
    constexpr float kRoundingLaunchUs = 0.883;
    constexpr float kSerialLaunchUs = 2.3f;    // where kernels cannot overlap
    constexpr float kRoundingWavesUs = 0.958;  // more, if the rows are too many to start early
    // For each k by which a row is too long for one CTA beside a GEMM, if it stays whole and if it is cut.
    constexpr float kRoundingUsPerLongK = 0.00035;
    constexpr float kRoundingCutUsPerLongK = 3.3e-05;
    constexpr float kRoundingBytes = 2.66;
    if (shape.experts > 1) {
      experts = shape.experts * (1 - std::pow(1 - 1.0f / shape.experts, shape.m));
      const float mean = shape.m / experts;
      rows_each = std::min<float>(shape.m, mean + std::sqrt(mean));
    }
    const float bytes_per_us = kMemoryEfficiency * 1000 * card.memory_gb_per_s;
    const float weights =
        experts * ceil_div(shape.n, kGroupRows) * shape.k_tiles() * tile_bytes(shape.format);
    memory_us = (weights + 2.0f * shape.m * (shape.n + shape.k)) / bytes_per_us;
    const bool is_cut = card.code_sm >= 90 && rounding_ctas(shape.m, shape.k, card.sms) > 1;
    rounding_us =
        (card.code_sm >= 90 ? kRoundingLaunchUs : kSerialLaunchUs) +
        (is_cut ? kRoundingCutUsPerLongK : kRoundingUsPerLongK) * std::max(shape.k - kMaxRowBesideGemm, 0) +
        kRoundingWavesUs * (shape.m > kEarlyRowsPerSm * card.sms) +
        kRoundingBytes * shape.m * shape.k / bytes_per_us;
  }

  float token_tiles(int tokens) const { return experts * ceil_ratio(rows_each, tokens); }
};

// Whether the token tiles fit in a grid's second dimension.
inline bool fits_grid_y(const Shape& shape, int tokens) {
  return count_token_tiles(shape.m, std::max(shape.experts, 1), tokens) <= 65535;
}

}  // namespace tcgen
