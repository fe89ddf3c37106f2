// The memory that each kernel needs, shared by the kernels and by dispatch.
#pragma once

#include <algorithm>

#include "common/schedule.h"

namespace tcgen {

// Rounded inputs in scratch memory: E4M3 [m][k_tiles * 128], then a float scale for each row.
TCGEN_SHARED_FN int64_t fp8_scales_offset(int m, int k_tiles) { return int64_t(m) * k_tiles * kTileK; }

TCGEN_SHARED_FN int64_t fp8_input_bytes(int m, int k_tiles) {
  return round_up(fp8_scales_offset(m, k_tiles) + (int64_t(m) + 8) * 4, 128);
}

// The most CTAs, of a row each, that an SM takes of a rounding kernel that starts early.
inline constexpr int kEarlyRowsPerSm = 4;
// The longest row whose rounding CTA finds registers beside a GEMM's.
inline constexpr int kMaxRowBesideGemm = 8192;

// The CTAs that round a row: a cluster for a longer one, if all can then start early.
TCGEN_SHARED_FN int rounding_ctas(int m, int k, int sms) {
  const int ctas = ceil_div(k, kMaxRowBesideGemm);
  return ctas <= 4 && int64_t(m) * ctas <= kEarlyRowsPerSm * sms ? ctas : 1;
}

TCGEN_SHARED_FN int weight_stage_bytes(Format format, int rows) {
  return rows / kGroupRows * tile_bytes(format);
}

// The partial sums of gemm/parts.cuh, at the end of the scratch memory.
TCGEN_SHARED_FN int64_t parts_bytes(int64_t tiles, int parts, int rows, int tokens) {
  return parts > 1 ? tiles * parts * rows * tokens * 4 : 0;
}

struct TiledSmem {
  int input_stage, stage, total;

  TCGEN_SHARED_FN TiledSmem(Format format, bool fp8, int rows, int tokens, int stages)
      : input_stage(tokens * kTileK * (fp8 ? 1 : 2)),
        stage(input_stage + weight_stage_bytes(format, rows)),
        total(stages * stage) {}
};

// The most shared memory with which two CTAs fit on an SM, each of which reserves another 1 KiB.
TCGEN_SHARED_FN int half_of_smem(int smem_bytes) { return (smem_bytes - 1024) / 2; }

// The multiplying warps of a stream CTA, if two CTAs are to fit in an SM's registers, and if one is.
TCGEN_SHARED_FN int stream_sharing_warps(int tokens) { return tokens == 8 ? 12 : 8; }
inline constexpr int kStreamMaxWarps = 16;

// The k tiles in a stream stage: about four tiles of weights in all, or the loader could not keep up.
TCGEN_SHARED_FN int stream_stage_tiles(int rows, int ways) {
  return std::min(ways, rows <= 32 ? 4 : rows <= 64 || ways == 4 ? 2 : 1);
}

// The tokens that a stream CTA loads. Other counts would read with bank conflicts.
TCGEN_SHARED_FN int stream_box_tokens(int m, int tokens) {
  return m < 4 ? m : std::min(round_up(m, 4), tokens);
}

// Byte offsets. A stage holds inputs, then weights. The inbox overlays all but the barriers.
struct StreamSmem {
  int weights, stage, barriers, total;

  TCGEN_SHARED_FN StreamSmem(Format format, int rows, int tokens, int ways, int split_k, int stages)
      : weights(stream_stage_tiles(rows, ways) * tokens * kTileK * 2),
        stage(round_up(weights + stream_stage_tiles(rows, ways) * weight_stage_bytes(format, rows), 1024)),
        barriers(
            std::max(stages * stage, inbox_bytes(rows / kGroupRows * ways, ceil_div(tokens, 8), 2, split_k))),
        total(barriers + (stages + std::max(stages, rows / kGroupRows)) * 16) {}
};

// A wgmma tile's tokens are a multiple of the step. A kernel is compiled for each multiple of the class, and
// serves narrower tiles too.
inline constexpr int kWgmmaTokenStep = 16, kWgmmaTokenClass = 64;
inline constexpr int kWgmmaMinTokens = 32, kWgmmaMaxTokens = 256;

// The consumer warpgroups that an SM's registers hold.
TCGEN_SHARED_FN int wgmma_max_warpgroups(bool fp8, int tokens) {
  return tokens <= (fp8 ? 64 : 128) ? 4 : tokens <= 192 ? 3 : 2;
}

// A stage holds a k tile, which halves the ring's bookkeeping, or half of one if that would leave too few
// stages.
TCGEN_SHARED_FN int wgmma_stages_per_tile(bool fp8, int tokens) { return fp8 || tokens <= 128 ? 1 : 2; }

// Up to this many tokens and two warpgroups there is also a variant of which two CTAs fit on an SM.
inline constexpr int kWgmmaSharingTokens = 64;

// Whether a CTA stores by TMA and walks many tiles. If not it takes one, which leaves through the inbox.
TCGEN_SHARED_FN bool wgmma_is_persistent(int k_parts, int n) { return k_parts == 1 && n % 8 == 0; }

// Byte offsets; the inputs come first, and the inbox overlays all before the briefs.
struct WgmmaSmem {
  static constexpr int kStoreTokens = 32;  // per TMA store
  static constexpr int kStoreBuffers = 4;  // per warpgroup
  static constexpr int kStoreBytes = kStoreTokens * 128;

  static constexpr int kBriefs = 2;

  int input_stage, weight_buffers, stores, weights, briefs;
  int brief_tops, brief_scales,
      brief_bytes;  // within a brief, which starts with the work and the rows' terms
  int barriers, total;

  TCGEN_SHARED_FN WgmmaSmem(Format format, bool fp8, int rows, int tokens, int ways, int split_k, int stages,
                            bool persistent)
      : input_stage(tokens * kTileK * (fp8 ? 1 : 2) / wgmma_stages_per_tile(fp8, tokens)),
        weight_buffers(ceil_div(stages, wgmma_stages_per_tile(fp8, tokens))),
        stores(stages * input_stage),
        weights(stores + (persistent ? rows / 64 * kStoreBuffers * kStoreBytes : 0)),
        briefs(std::max(
            weights + weight_buffers * weight_stage_bytes(format, rows),
            inbox_bytes(rows / 16 * ways, ceil_div(tokens, kStoreTokens), kStoreTokens / 8, split_k))),
        brief_tops(32 + rows * 8),
        brief_scales(brief_tops + rows),
        brief_bytes(brief_scales + (fp8 ? round_up(tokens, kStoreTokens) * 4 : 0)),
        barriers(briefs + (persistent ? kBriefs : 1) * brief_bytes),
        total(barriers + (stages + 2 * kBriefs) * 16 + rows / 16 * 8) {}
};

}  // namespace tcgen
