// Moves weights between the row-major layout of files and tiles. A job as in convert.h.
#pragma once

#include "common/numbers.h"

namespace tcgen {

// One index is one row of one tile. What pads the tiles is left as it is.
struct RepackJob {
  bool to_tiles;
  Format format;
  int64_t n, blocks;  // of the matrix; blocks in a row
  uint64_t* codes;    // 16 to a word
  uint8_t* scales;
  uint8_t* tiles;
  RowInfo* rows;  // packing raises `top_scale`, from zero

  TCGEN_INLINE int64_t k_tiles() const { return ceil_div(blocks * block_elems(format), kTileK); }
  TCGEN_INLINE int64_t count() const { return round_up(n, kGroupRows) * k_tiles(); }

  TCGEN_INLINE void operator()(int64_t index) const {
    const int tile_row = index % kGroupRows, words = block_elems(format) / 16, per_tile = kTileK / 16 / words;
    const int64_t number = index / kGroupRows, row = number / k_tiles() * kGroupRows + tile_row;
    const int64_t first = number % k_tiles() * per_tile;
    if (row >= n) return;
    uint8_t* tile = tiles + number * tile_bytes(format);
    uint32_t top = 0;
    for (int block = 0; block < per_tile && first + block < blocks; ++block) {
      const int64_t at = row * blocks + first + block;
      uint8_t& scale = tile[scale_offset(tile_row, block)];
      to_tiles ? scale = scales[at] : scales[at] = scale;
      for (int i = 0; i < words; ++i) {
        const int word = block * words + i;
        auto& tiled = reinterpret_cast<uint64_t*>(tile + chunk_offset(tile_row, word / 2))[word % 2];
        uint64_t& plain = codes[at * words + i];
        to_tiles ? tiled = reorder<true>(plain) : plain = reorder<false>(tiled);
        if (tiled & 0x7777777777777777 && scale > top) top = scale;
      }
    }
    if (to_tiles) raise_top_scale(rows[row], top);
  }

  template <bool kToTiles>
  static TCGEN_INLINE uint64_t reorder(uint64_t from) {
    uint64_t to = 0;
    for (int nibble = 0; nibble < 16; ++nibble) {
      const int k = k_of_nibble(nibble);
      to |= (from >> 4 * (kToTiles ? k : nibble) & 15) << 4 * (kToTiles ? nibble : k);
    }
    return to;
  }

  // Other threads hold the row's other tiles. The bytes after `top_scale` are still zero.
  static TCGEN_INLINE void raise_top_scale(RowInfo& row, uint32_t top) {
    auto* word = reinterpret_cast<uint32_t*>(&row.top_scale);
#ifdef __CUDA_ARCH__
    atomicMax(word, top);
#else
    for (uint32_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
         seen < top &&
         !__atomic_compare_exchange_n(word, &seen, top, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED);) {
    }
#endif
  }
};

}  // namespace tcgen
