// Which part of a problem a CTA works on.
#pragma once

#include "common/problem.h"

namespace tcgen {

struct Range {
  int begin, end;

  TCGEN_SHARED_FN int size() const { return end - begin; }
};

// a / b for 0 <= a < 2^21, in a few instructions where a division takes thirty.
#ifdef __CUDACC__
__device__ __forceinline__ int divide_small(int a, int b) { return __float2int_rz(__fdividef(a + 0.5f, b)); }
#endif

// Part `index` of [0, count) cut into `parts` nearly equal parts.
TCGEN_SHARED_FN Range share(int count, int index, int parts) {
  return {int(unsigned(count) * index / parts), int(unsigned(count) * (index + 1) / parts)};
}

// An upper bound for a grouped problem, whose row counts the host does not know.
TCGEN_SHARED_FN int count_token_tiles(int m, int experts, int tokens) {
  const int busy = experts < m ? experts : m;
  return busy + (m - busy) / tokens;
}

struct TileIndex {
  int row, token;
};

// Orders tiles so that those in flight together cover a few token tiles and many row tiles: both operands
// then come from memory about once per wave, and an input tile is several times larger than a weight tile.
struct TileOrder {
  int row_tiles, token_tiles;
  int band = 4;  // token tiles in flight

  TCGEN_SHARED_FN int count() const { return row_tiles * token_tiles; }

  TCGEN_SHARED_FN TileIndex operator[](unsigned index) const {
    if (token_tiles == 1) return {int(index), 0};
    const unsigned first = index / (band * row_tiles) * band, rest = index - first * row_tiles;
    const unsigned width = token_tiles - int(first) < band ? token_tiles - first : band;
    return {int(rest / width), int(first + rest % width)};
  }
};

// The fp32 sums of 16 weight rows and 8 tokens.
inline constexpr int kFragmentBytes = 512;

// The shared memory that a Reducer needs in each of `ctas` CTAs.
TCGEN_SHARED_FN int inbox_bytes(int warps, int units, int fragments, int ctas) {
  return warps * round_up(units, ctas) * fragments * kFragmentBytes;
}

}  // namespace tcgen
