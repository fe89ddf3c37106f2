// The sizes and offsets of Blackwell's FP4 x FP4 kernels, on which their launchers and dispatch agree.
#pragma once

#include "common/schedule.h"

namespace tcgen {

// The tensor cores take scales in atoms of 128 rows x 4 blocks.
inline constexpr int kAtomRows = 128;
inline constexpr int kAtomBytes = 512;

TCGEN_SHARED_FN int slices_per_tile(Format format) { return kTileK / block_elems(format) / 4; }

// Offset of a row's four scales among the atoms that hold the same four blocks of a tile's rows.
TCGEN_SHARED_FN int atom_offset(int row) {
  return row / kAtomRows * kAtomBytes + row % 32 * 16 + row % kAtomRows / 32 * 4;
}

// How a problem is cut up, and where its temporaries lie in the scratch buffer.
//
//   codes         [m][k tiles][64 bytes], the nibbles of a block in the weights' order
//   scales        [token tile][k tile][slice][atom]
//   token scales  [token tile][token] float
//   token tiles   [token tile] its tokens and expert, looked up once for the GEMM; used if grouped
//   counters      [tile]: how many of its parts of K are done; only if K is split
//   partial sums  [tile][part][rows x tokens] float, in the order of the threads' registers; likewise
struct Fp4Tiling {
  Format format;
  int m, k_tiles;
  int rows, tokens, split_k;  // `rows` are those of a pair, if CTAs work in pairs
  TileOrder order;

  TCGEN_SHARED_FN int atoms() const { return ceil_div(tokens, kAtomRows); }
  TCGEN_SHARED_FN int tile_scale_bytes() const { return slices_per_tile(format) * atoms() * kAtomBytes; }
  TCGEN_SHARED_FN int64_t code_row_bytes() const { return int64_t(k_tiles) * kRowBytes; }
  TCGEN_SHARED_FN int64_t scale_band_bytes() const { return int64_t(k_tiles) * tile_scale_bytes(); }
  TCGEN_SHARED_FN int64_t slots() const { return int64_t(order.token_tiles) * tokens; }
  TCGEN_SHARED_FN int counters() const { return split_k > 1 ? order.count() : 0; }
  TCGEN_SHARED_FN int jobs() const { return order.count() * split_k; }

  TCGEN_SHARED_FN int64_t scales_at() const { return round_up(m * code_row_bytes(), 128); }
  TCGEN_SHARED_FN int64_t token_scales_at() const {
    return scales_at() + order.token_tiles * scale_band_bytes();
  }
  TCGEN_SHARED_FN int64_t token_tiles_at() const { return token_scales_at() + 4 * slots(); }
  TCGEN_SHARED_FN int64_t counters_at() const { return token_tiles_at() + 16 * int64_t(order.token_tiles); }
  TCGEN_SHARED_FN int64_t partials_at() const { return round_up(counters_at() + 4 * counters(), 128); }
  TCGEN_SHARED_FN int64_t scratch_bytes() const {
    return partials_at() + int64_t(counters()) * split_k * rows * tokens * 4;
  }
};

inline Fp4Tiling fp4_tiling(Format format, int m, int n, int k_tiles, int experts, int rows, int tokens,
                            int split_k) {
  // Both operands have 4 bits, so a wave of some 150 CTAs reads least when it is about square.
  const int band = 2048 / tokens;
  const TileOrder order{ceil_div(n, rows), count_token_tiles(m, experts, tokens), band};
  return {format, m, k_tiles, rows, tokens, split_k, order};
}

namespace sm100 {

inline constexpr int kCtaRows = 128;
inline constexpr int kMaxTokens = 256;
inline constexpr int kTokenStep = 32;  // a tile's tokens are a multiple of this
inline constexpr int kStageKTiles = 2;
inline constexpr int kBarrierBytes = 256;
inline constexpr int kMaxStages = 12;
inline constexpr int kDrainTokens = 64;  // what the epilogue moves at a time
inline constexpr int kStagingBytes = kDrainTokens * kCtaRows * 2;

// One CTA's stage: weight codes, input codes, weight scales, input scales. Each is a multiple of 1 KiB.
struct Stage {
  int input_codes, weight_scales, input_scales, bytes;

  TCGEN_SHARED_FN explicit Stage(const Fp4Tiling& tiling)
      : input_codes(kStageKTiles * kCtaRows * kRowBytes),
        weight_scales(input_codes + kStageKTiles * tiling.tokens * kCtaRows / tiling.rows * kRowBytes),
        input_scales(weight_scales + kStageKTiles * slices_per_tile(tiling.format) * kAtomBytes),
        bytes(input_scales + kStageKTiles * tiling.tile_scale_bytes()) {}
};

inline constexpr int kFixedSmemBytes = kStagingBytes + kBarrierBytes;

// TMEM columns: two accumulators, then one stage's scales of the weights and of the input.
inline constexpr int kTmemColumns = 512;
inline constexpr int kWeightScaleColumn = 448;
inline constexpr int kInputScaleColumn = kWeightScaleColumn + 16;
static_assert(kInputScaleColumn + 16 * kMaxTokens / kAtomRows <= kTmemColumns);

// Two accumulators of 256 tokens do not fit beside the scales, so they share kDrainTokens columns.
TCGEN_SHARED_FN bool accumulators_overlap(int tokens) { return 2 * tokens > kWeightScaleColumn; }
TCGEN_SHARED_FN int accumulator_column(int buffer, int tokens) {
  return buffer * (accumulators_overlap(tokens) ? tokens - kDrainTokens : tokens);
}
static_assert(accumulator_column(1, kMaxTokens) + kMaxTokens <= kWeightScaleColumn);
static_assert(!accumulators_overlap(kMaxTokens - kTokenStep));

}  // namespace sm100

namespace sm120 {

inline constexpr int kBarrierBytes = 256;
inline constexpr int kMaxStages = 16;

struct TileShape {
  int rows, tokens;
  int row_warps;  // of the eight that multiply
};

inline constexpr int kMaxSplitTokens = 128;  // larger tiles have no registers left to add parts of K with

inline constexpr TileShape kTileShapes[] = {{128, 256, 2}, {128, 128, 2}, {64, 64, 2}, {128, 32, 4}};

// A stage holds one k tile: input codes, input scales, then the weights' tiles as they lie in memory.
struct Stage {
  int input_scales, weights, payload, bytes;

  TCGEN_SHARED_FN Stage(Format format, int rows, int tokens)
      : input_scales(tokens * kRowBytes),
        weights(input_scales + slices_per_tile(format) * ceil_div(tokens, kAtomRows) * kAtomBytes),
        payload(weights + rows / kGroupRows * tile_bytes(format)),
        bytes(round_up(payload, 8 * kRowBytes)) {}  // the period of the swizzle
};

}  // namespace sm120
}  // namespace tcgen
