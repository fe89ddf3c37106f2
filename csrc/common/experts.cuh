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
__device__ __forceinline__ TokenTile find_token_tile(const Problem& problem, int tile, int tile_tokens) {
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
  int own = 0;
#pragma unroll 4
  for (int expert = run.begin; expert < run.end; ++expert)
    own += ceil_div(rows_of(expert).size(), tile_tokens);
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
    for (; tile * tile_tokens >= rows.size(); rows = rows_of(++found.expert))
      tile -= ceil_div(rows.size(), tile_tokens);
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

__device__ __forceinline__ RowInfo row_info(const Weights& weights, int expert, int row) {
  return weights.rows[int64_t(expert) * weights.groups() * kGroupRows + min(row, weights.n - 1)];
}

}  // namespace tcgen
