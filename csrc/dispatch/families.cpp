#include "dispatch/families.h"

namespace tcgen {

void offer_skinny(const Card& card, const Shape& shape, const Offer& offer) {
  if (shape.m > 32) return;
  for (int rows : {16, 32, 64})
    for (int tokens : {8, 16})
      for (int warps : {4, 8, 16})
        for (int ahead : {0, 1, 2, 4}) {
          if (tokens == 16 && shape.m <= 8) continue;
          if (tokens == 8 && shape.m > 8) continue;
          if (sum_tile_bytes(rows, tokens, warps) > card.smem_bytes) continue;
          offer({Kernel::kSkinny, rows, tokens, warps, 1, ahead, 0, 1});
        }
}

void offer_tiled(const Card& card, const Shape& shape, bool fp8, const Offer& offer) {
  for (int rows : {64, 128, 256})
    for (int tokens : {32, 64, 128})
      for (int split : {1, 2, 4})
        for (int stages : {2, 3}) {
          if (split > shape.k_tiles() || (split > 1 && (shape.experts || shape.m > 1024))) continue;
          if (TiledSmem(shape.format, fp8, rows, tokens, stages).total > card.smem_bytes) continue;
          const int64_t scratch = (fp8 ? fp8_input_bytes(shape.m, shape.k_tiles()) : 0) +
                                  (split > 1 ? int64_t(split) * shape.m * round_up(shape.n, 32) * 4 : 0);
          offer({fp8 ? Kernel::kTiledFp8 : Kernel::kTiled, rows, tokens, split, 1, stages, scratch, 1e6});
        }
}

void offer_wgmma(const Card& card, const Shape& shape, bool fp8, const Offer& offer) {
  for (int tokens : {16, 32, 48, 64, 96, 128, 160, 192, 224, 256})
    for (int rows = 64; rows <= wgmma_max_rows(fp8, tokens); rows += 64)
      for (int multicast : {1, 2})
        for (int split = 1; split * multicast <= kMaxCluster && split <= shape.k_tiles(); ++split)
          for (int per_sm = 1; per_sm <= (tokens <= kWgmmaSmallTokens ? 2 : 1); ++per_sm) {
            if (fp8 && tokens < 64) continue;
            int stages = 32;
            while (WgmmaSmem(shape.format, fp8, rows, tokens, stages).total >
                   (card.smem_bytes + 1024) / per_sm - 1024)
              --stages;
            const int cluster = split * multicast;
            const int64_t units = int64_t(ceil_div(shape.n, rows * multicast)) * ceil_div(shape.m, tokens);
            const float waves = ceil_div(units, card.cluster_sms[cluster - 1] / cluster);
            const float batch = std::max(rows / 64 * std::max(2.f * tokens, fp8 ? 170.f : 120.f), 200.f) *
                                (multicast == 2 ? 1 : 1.02);
            const float cycles = waves * (ceil_div(shape.k_tiles(), split) * (fp8 ? 1 : 2) * batch + 500 +
                                          (split > 1 ? 500 + rows * tokens / 8 : 0));
            offer({fp8 ? Kernel::kWgmmaFp8 : Kernel::kWgmma, rows, tokens, split, multicast, stages,
                   fp8 ? fp8_input_bytes(shape.m, shape.k_tiles()) : 0, cycles / 1700 + (fp8 ? 3.5f : 2)});
          }
}

}  // namespace tcgen
