// The plans of the mma.sync kernels that every card has.
#include "dispatch/costs.h"
#include "dispatch/families.h"

namespace tcgen {
namespace {

// Of one m16n8k16 with fp32 sums on one of an SM's four tensor cores, from the data sheets. sm_86, sm_89 and
// sm_120 take 32 on GeForce cards and 16 on others.
float mma_clocks(const Card& card) {
  return card.sm == 90 ? 6 : card.sm == 75 ? 16 : card.sm == 80 || card.sm / 10 == 10 ? 8 : 24;
}

}  // namespace

void offer_skinny(const Card& card, const Shape& shape, const Offer& offer) {
  constexpr float kFixedUs = 0.602;
  constexpr float kRoundClocks = 1710;
  constexpr float kFinishClocksPerPart = 34.5;
  constexpr float kDecodeClocks = 353;
  constexpr float kInputClocksPerToken = 17.5;
  constexpr float kCrowdClocks = 709;
  const Load load(card, shape);
  const int tokens = load.rows_each <= 8 ? 8 : 16;
  if (load.rows_each > 64 || !fits_grid_y(shape, tokens)) return;
  for (const int rows : {16, 32}) {
    for (const int ways : {1, 2, 4, 8, 16}) {
      if (ways > shape.k_tiles()) break;
      const int strips = rows / 16, blocks = tokens / 8;
      const float per_sm = ceil_ratio(ceil_div(shape.n, rows) * load.token_tiles(tokens), card.sms);
      const int resident = std::max(1, (strips * blocks > 1 ? 20 : 32) / ways);
      const float tile_clocks = strips * std::max(kDecodeClocks, 8 * blocks * mma_clocks(card)) +
                                kInputClocksPerToken * std::min<float>(tokens, load.rows_each);
      const float issue = per_sm * round_up(shape.k_tiles(), ways) * tile_clocks / 4;
      const float latency = ceil_ratio(per_sm, resident) * (ceil_div(shape.k_tiles(), ways) * kRoundClocks +
                                                            kFinishClocksPerPart * ways * strips * blocks);
      const float busy_us = (overlapped(issue, latency) + kCrowdClocks * (per_sm - 1)) / card.clock_mhz;
      offer({.kernel = Kernel::kSkinny,
             .rows = rows,
             .tokens = tokens,
             .ways = ways,
             .microseconds = kFixedUs + overlapped(busy_us, load.memory_us)});
    }
  }
}

void offer_tiled(const Card& card, const Shape& shape, bool fp8, const Offer& offer) {
  constexpr float kStartUs = 2.43;
  constexpr float kAddPartsUs = 1.2;
  constexpr float kTileDecodeClocks = 568;
  constexpr float kTileClocksPerBlock = 143;
  constexpr float kLoneWarpSlowdown = 1.14;
  constexpr float kLatencyClocks = 804;
  constexpr float kStoreClocksPerToken = 55;
  constexpr float kL2BytesPerClock = 22.2;
  const Load load(card, shape);
  const int64_t input_bytes = fp8 ? fp8_input_bytes(shape.m, shape.k_tiles()) : 0;
  for (const int tokens : {32, 64, 128}) {
    if (tokens > 32 && tokens >= 2 * load.rows_each) break;
    for (const int rows : {64, 128, 256}) {
      for (int stages = 2; stages <= 4; ++stages) {
        const TiledSmem smem(shape.format, fp8, rows, tokens, stages);
        if (smem.total > card.smem_bytes) break;
        const int warps = rows / 32, register_warps = tokens == 32 ? 16 : 8;
        const int fitting = std::min((card.smem_bytes + 1024) / (smem.total + 1024), register_warps / warps);
        const float tiles = ceil_div(shape.n, rows) * load.token_tiles(tokens);
        const float tensor = (fp8 ? 8 : 16) * tokens / 8 * mma_clocks(card);
        const float warp_clocks = overlapped(tensor, kTileDecodeClocks + kTileClocksPerBlock * tokens / 8);
        for (const int split : {1, 2, 3, 4, 6, 8, 12, 16}) {
          if (split > 1 && (shape.experts || split > shape.k_tiles() || tiles * split > 3 * card.sms)) break;
          const float per_sm = ceil_ratio(tiles * split, card.sms),
                      resident = std::min<float>(per_sm, fitting);
          const float step =
              overlapped(warp_clocks * std::max(ceil_ratio(resident * warps, 4), kLoneWarpSlowdown),
                         std::max(resident * smem.stage / kL2BytesPerClock, kLatencyClocks / (stages - 1)));
          const float clocks =
              per_sm / resident * (ceil_div(shape.k_tiles(), split) * step + kStoreClocksPerToken * tokens);
          const int64_t partial_bytes = parts_bytes(tiles, split, rows, tokens);
          const float adding_us =
              split > 1 ? kAddPartsUs + partial_bytes / (kL2BytesPerClock * card.sms * card.clock_mhz) : 0;
          offer({.kernel = fp8 ? Kernel::kTiledFp8 : Kernel::kTiled,
                 .rows = rows,
                 .tokens = tokens,

                 .stages = stages,
                 .scratch_bytes = input_bytes + partial_bytes,
                 .k_parts = split,
                 .microseconds = kStartUs + fp8 * load.rounding_us +
                                 overlapped(clocks / card.clock_mhz, load.memory_us) + adding_us});
        }
      }
    }
  }
}

}  // namespace tcgen
