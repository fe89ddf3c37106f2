// The memory that each kernel needs, shared by the kernels and by dispatch.
#pragma once

#include "common/schedule.h"

namespace tcgen {

// Rounded inputs in scratch memory: E4M3 [m][k_tiles * 128], then a float scale for each row.
TCGEN_SHARED_FN int64_t fp8_scales_offset(int m, int k_tiles) { return int64_t(m) * k_tiles * kTileK; }

TCGEN_SHARED_FN int64_t fp8_input_bytes(int m, int k_tiles) {
  return round_up(fp8_scales_offset(m, k_tiles) + int64_t(m) * 4, 128);
}

TCGEN_SHARED_FN int weight_stage_bytes(Format format, int rows) {
  return rows / kGroupRows * tile_bytes(format);
}

struct TiledSmem {
  int input_stage, stage, total;

  TCGEN_SHARED_FN TiledSmem(Format format, bool fp8, int rows, int tokens, int stages)
      : input_stage(tokens * kTileK * (fp8 ? 1 : 2)),
        stage(input_stage + weight_stage_bytes(format, rows)),
        total(stages * stage > sum_tile_bytes(rows, tokens) ? stages * stage : sum_tile_bytes(rows, tokens)) {
  }
};

// Up to this many tokens, a wgmma CTA leaves room on its SM for a second one.
inline constexpr int kWgmmaSmallTokens = 64;

// A third warpgroup of 64 rows fits where 160 registers a thread are enough.
TCGEN_SHARED_FN int wgmma_max_rows(bool fp8, int tokens) {
  return tokens > kWgmmaSmallTokens && tokens <= (fp8 ? 160 : 192) ? 192 : 128;
}

// Whether a wgmma CTA stores by TMA and walks many tiles; if not, it takes one.
TCGEN_SHARED_FN bool wgmma_is_persistent(int tokens, int split_k, int n, bool grouped) {
  return tokens > kWgmmaSmallTokens && split_k == 1 && n % 8 == 0 && !grouped;
}

// Byte offsets, in order. The sum tile overlays everything before `input_scales`.
struct WgmmaSmem {
  static constexpr int kStoreTokens = 32;  // per TMA store
  static constexpr int kStoreBuffers = 4;  // per warpgroup
  static constexpr int kStoreBytes = kStoreTokens * 128;

  int weight_buffers, stores, weights, input_scales, barriers, total;

  TCGEN_SHARED_FN WgmmaSmem(Format format, bool fp8, int rows, int tokens, int stages)
      : weight_buffers(fp8 ? stages : stages / 2 + 1),
        stores(stages * tokens * 128),
        weights(stores + (tokens > kWgmmaSmallTokens ? rows / 64 * kStoreBuffers * kStoreBytes : 0)),
        input_scales(weights + weight_buffers * weight_stage_bytes(format, rows)),
        barriers(0),
        total(0) {
    if (input_scales < sum_tile_bytes(rows, tokens)) input_scales = sum_tile_bytes(rows, tokens);
    barriers = input_scales + (fp8 ? rows / 64 * tokens * 4 : 0);
    total = barriers + stages * 16;
  }
};

}  // namespace tcgen
