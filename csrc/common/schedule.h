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

// A positive number prepared on the host, by which a kernel divides anything under 2^31 in two instructions.
class Divisor {
 public:
  TCGEN_SHARED_FN Divisor(int value = 1) : value_(value) {
    while (int64_t(1) << (shift_ - 31) < value) ++shift_;
    factor_ = ceil_div(uint64_t(1) << shift_, value);
  }

  TCGEN_SHARED_FN operator int() const { return value_; }
  TCGEN_SHARED_FN int divide(unsigned dividend) const { return uint64_t(dividend) * factor_ >> shift_; }

 private:
  int value_, shift_ = 31;
  unsigned factor_ = 0;
};

TCGEN_SHARED_FN int quotient(unsigned dividend, unsigned divisor) { return dividend / divisor; }
TCGEN_SHARED_FN int quotient(unsigned dividend, const Divisor& divisor) { return divisor.divide(dividend); }

// Part `index` of [0, count) cut into `parts` nearly equal parts.
template <class Parts>
TCGEN_SHARED_FN Range share(int count, int index, const Parts& parts) {
  return {quotient(count * index, parts), quotient(count * (index + 1), parts)};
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
class TileOrder {
 public:
  int row_tiles, token_tiles;

  // `band` is the number of token tiles in flight.
  TCGEN_SHARED_FN TileOrder(int row_tiles = 1, int token_tiles = 1, int band = 1)
      : row_tiles(row_tiles),
        token_tiles(token_tiles),
        band_(band),
        last_band_((token_tiles - 1) % band + 1),
        band_tiles_(band * row_tiles) {}

  TCGEN_SHARED_FN int count() const { return row_tiles * token_tiles; }

  TCGEN_SHARED_FN TileIndex operator[](int index) const {
    const int first = band_tiles_.divide(index) * band_, rest = index - first * row_tiles;
    const bool last = first + band_ > token_tiles;
    const int row = last ? last_band_.divide(rest) : band_.divide(rest);
    return {row, first + rest - row * (last ? last_band_ : band_)};
  }

 private:
  Divisor band_, last_band_, band_tiles_;
};

// The fp32 sums of 16 weight rows and 8 tokens.
inline constexpr int kFragmentBytes = 512;

// The shared memory that a Reducer needs in each of `ctas` CTAs.
TCGEN_SHARED_FN int inbox_bytes(int warps, int units, int fragments, int ctas) {
  return warps * round_up(units, ctas) * fragments * kFragmentBytes;
}

}  // namespace tcgen
