// Finds the input rows and weights of a token tile, in plain and grouped problems alike.
#pragma once

#include "common/schedule.h"
#include "ptx/sync.cuh"

namespace tcgen {

// The input rows of one token tile, and the expert whose weights they meet.
struct TokenTile {
  Range tokens;  // empty for a grouped problem's surplus tiles
  int expert;
};

// For a whole warp. A grouped problem's offsets come from the previous kernel, so this waits for it.
template <class Tokens>
__device__ __forceinline__ TokenTile find_token_tile(const Problem& problem, int tile, Tokens tile_tokens) {
  if (!problem.offsets) {
    return {{tile * tile_tokens, min(problem.m, (tile + 1) * tile_tokens)}, 0};
  }
  ptx::griddepcontrol_wait();
  // Each lane counts the tiles of a run of experts; a scan finds the run that holds `tile`.
  const int lane = threadIdx.x % 32;
  const Range run = share(problem.experts, lane, 32);
  const auto rows_of = [&](int expert) {
    const int begin = max(problem.offsets[expert], 0);
    return Range{begin, max(begin, min(problem.offsets[expert + 1], problem.m))};
  };
  const auto tiles_of = [&](Range rows) { return quotient(rows.size() + tile_tokens - 1, tile_tokens); };
  int own = 0;
#pragma unroll 4
  for (int expert = run.begin; expert < run.end; ++expert) own += tiles_of(rows_of(expert));
  int through = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(~0u, through, step);
    if (lane >= step) through += below;
  }
  tile -= through - own;
  const bool holds = tile >= 0 && tile < own;
  TokenTile found{};
  if (holds) {
    Range rows = rows_of(found.expert = run.begin);
    for (; tile * tile_tokens >= rows.size(); rows = rows_of(++found.expert)) tile -= tiles_of(rows);
    found.tokens = {rows.begin + tile * tile_tokens, min(rows.end, rows.begin + (tile + 1) * tile_tokens)};
  }
  const int holder = __ffs(__ballot_sync(~0u, holds)) - 1;
  const auto from_holder = [&](int value) { return __shfl_sync(~0u, value, holder); };
  return {{from_holder(found.tokens.begin), from_holder(found.tokens.end)}, from_holder(found.expert)};
}

// The first tile of one 32-row group. Groups past the last repeat it; their results are never stored.
__device__ __forceinline__ const uint8_t* group_tiles(const Weights& weights, int expert, int group,
                                                      int tile_bytes) {
  const int groups = weights.groups();
  return weights.tiles + (int64_t(expert) * groups + min(group, groups - 1)) * weights.k_tiles * tile_bytes;
}

// A gated problem's rows are walked in runs of kRun that come in turn from the gate and from the up half, so
// that both operands of an output meet in one CTA. This is where the row at `place` in that walk is stored.
template <int kRun = 16>
__device__ __forceinline__ int stored_row(const Problem& problem, unsigned place) {
  return problem.gate ? place / kRun % 2 * (problem.weights.n / 2) + place / (2 * kRun) * kRun + place % kRun
                      : place;
}

// For a kernel so short that even the tests for a gate would show in its time: it is compiled twice, and this
// tells the compiler which way they go.
template <bool kGated>
__device__ __forceinline__ Problem specialized(Problem problem) {
  problem.gate = kGated ? Activation(max(unsigned(problem.gate), unsigned(kSilu))) : kNoActivation;
  problem.accumulate &= !kGated;
  return problem;
}

struct StripPlace {
  int group, row;
};

// Where the first strip of a CTA's warp lies among the CTA's groups, which come in turn from the gate and
// from the up half if there is a gate.
__device__ __forceinline__ StripPlace first_strip(const Problem& problem, int warp) {
  return problem.gate ? StripPlace{warp & ~1, warp % 2 * 16} : StripPlace{warp, 0};
}

// The bytes from a warp's first strip of 16 rows to its second: the next in the tile, or the same one of the
// up half's tile, which lies `to_up` bytes after the gate's.
template <class Offset>
struct StripSteps {
  Offset codes, scales;

  __device__ __forceinline__ StripSteps(const Problem& problem, Offset to_up)
      : codes(problem.gate ? to_up : chunk_offset(16, 0)),
        scales(problem.gate ? to_up : scale_offset(16, 0) - scale_offset(0, 0)) {}
};

__device__ __forceinline__ RowInfo row_info(const Weights& weights, int expert, int row) {
  return weights.rows[int64_t(expert) * weights.groups() * kGroupRows + min(row, weights.n - 1)];
}

}  // namespace tcgen
