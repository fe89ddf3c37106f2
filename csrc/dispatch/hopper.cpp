// The plans of Hopper's own kernels.
#include "dispatch/costs.h"
#include "dispatch/families.h"

namespace tcgen {
namespace {

constexpr int kMaxStages = 24;

// The most stages, in whole `unit`s and up to about `useful`, for which bytes(stages) fits.
int fit_stages(int unit, int useful, int limit, auto bytes) {
  int stages = std::min(round_up(useful, unit), kMaxStages / unit * unit);
  while (stages > 0 && bytes(stages) > limit) stages -= unit;
  return stages;
}

float stream_microseconds(const Card& card, const Shape& shape, const Load& load, const Plan& plan) {
  constexpr float kGapUs = 1.13;
  constexpr float kSplitUs = 0.47;
  constexpr float kFinishUsPerBlock = 0.0536;
  constexpr float kStepClocks = 447;
  constexpr float kStepClocksPerBlock = 99.5;
  constexpr float kLoneWarp = 1.5;
  constexpr float kFourWarps = 0.947;
  constexpr float kSmBytesPerClock = 42.9;
  constexpr float kRingLatencyClocks = 4270;
  constexpr float kOddRound = 0.481;
  constexpr float kPairedUs = 1.43;
  constexpr float kIssueClocks = 221;
  constexpr float kIssueClocksPerCopy = 92.5;
  const int groups = plan.rows / kGroupRows, blocks = plan.tokens / 8,
            k_tiles = ceil_div(shape.k_tiles(), plan.split_k);
  const float ctas = ceil_div(shape.n, plan.rows) * load.token_tiles(plan.tokens) * plan.split_k;
  const float per_sm = ceil_ratio(ctas, card.cluster_sms[plan.split_k - 1]);
  const float resident = std::min(per_sm, 2.0f), depth = ceil_ratio(resident * groups * plan.ways, 4);
  const float step = (kStepClocks + kStepClocksPerBlock * blocks) *
                     std::max(depth * (depth > 2 ? kFourWarps : 1), kLoneWarp);
  const float multiplying = ceil_div(k_tiles, plan.ways) * step;
  const int bytes =
      weight_stage_bytes(shape.format, plan.rows) + stream_box_tokens(shape.m, plan.tokens) * kTileK * 2;
  const int stage_tiles = stream_stage_tiles(plan.rows, plan.ways), held = plan.stages * stage_tiles;
  const float issuing = k_tiles * (kIssueClocks + kIssueClocksPerCopy * groups) / stage_tiles;
  const float loading =
      std::max(resident * k_tiles * bytes / kSmBytesPerClock, kRingLatencyClocks * (k_tiles - held) / held);
  const float cta_us = overlapped(overlapped(multiplying, issuing), loading) / card.clock_mhz + kGapUs +
                       kFinishUsPerBlock * blocks + kSplitUs * std::log2(plan.split_k);
  const float busy_us = (per_sm + kOddRound * (per_sm > 2)) / resident * cta_us + kPairedUs * (per_sm >= 2);
  // The ring decouples the two, so they overlap better than elsewhere.
  return std::sqrt(overlapped(double(busy_us) * busy_us, double(load.memory_us) * load.memory_us));
}

float wgmma_microseconds(const Card& card, const Shape& shape, const Load& load, const Plan& plan,
                         bool persistent, bool sharing) {
  constexpr float kStartUs = 0.372;
  constexpr float kSharingGainUs = 0.312;
  constexpr float kClocksPerToken = 0.922;
  constexpr float kDecode16Clocks = 166;
  constexpr float kDecode8Clocks = 236;
  constexpr float kLone16Clocks = 269;
  constexpr float kLone8Clocks = 306;
  constexpr float kIdleSmGain = 0.2;
  constexpr float kInflowBytesPerClock = 127;
  constexpr float kMulticastGain = 0.08f;
  constexpr float kMulticastUs = 0.823;
  constexpr float kStageLatencyClocks = 1390;
  constexpr float kStoreClocks = 1800;
  constexpr float kStoreClocksPerToken = 8.56;
  constexpr float kInboxClocks = 1110;
  constexpr float kInboxClocksPerToken = 12.6;
  constexpr float kRemoteClocksPerToken = 16.8;
  constexpr float kRestartClocks = 2910;
  constexpr float kClocksPerPart = 587;
  constexpr float kClocksPerLine = 1.18;
  constexpr float kAddPartsUs = 1.17;
  constexpr float kAddUsPerPart = 0.136;
  constexpr float kAddUsPerMegabyte = 0.385;
  const bool fp8 = plan.kernel == Kernel::kWgmmaFp8;
  const int cluster = plan.split_k * plan.multicast, slots = card.cluster_sms[cluster - 1] / cluster;
  const float tiles = ceil_div(shape.n, plan.rows * plan.multicast) * load.token_tiles(plan.tokens);
  // With parts, the whole waves come first and the last `cut` tiles follow in pieces.
  const float cut = plan.k_parts > 1 ? std::fmod(tiles, slots) : 0,
              piece_waves = ceil_ratio(cut * plan.k_parts, slots);
  const float waves = ceil_ratio(tiles - cut, slots) +
                      piece_waves * ceil_div(shape.k_tiles(), plan.k_parts) / shape.k_tiles();
  const float resident = sharing ? std::min(waves, 2.0f) : 1;
  const float tokens = plan.tokens, warpgroups = plan.rows / 64 * plan.ways * resident;

  // The card runs at its power limit, where decoding adds to the tensor cores' time and idle SMs give some
  // back.
  const float idle = 1 - tiles * cluster / (waves * card.sms);
  const float decode = fp8 ? kDecode8Clocks : kDecode16Clocks;
  const float working = warpgroups * (kClocksPerToken * tokens + decode) * (1 - kIdleSmGain * idle);
  const float waiting = fp8 ? kLone8Clocks : kLone16Clocks;
  const float bytes = std::min<float>(tokens, shape.m) * 128 * (1 - kMulticastGain * (plan.multicast - 1)) +
                      weight_stage_bytes(shape.format, plan.rows) / (fp8 ? 1 : 2);
  const float loading = plan.ways * std::max(resident * bytes / kInflowBytesPerClock,
                                             kStageLatencyClocks / (plan.stages - plan.ways));
  const int batches = ceil_div(ceil_div(shape.k_tiles(), plan.split_k), plan.ways) * (fp8 ? 1 : 2);
  const float loop = batches * (overlapped(overlapped(working, waiting), loading) +
                                kClocksPerLine * plan.ways * resident * bytes / 128);

  const float width = tokens * warpgroups, remote = 1 - 1.0f / plan.split_k;
  const float finish = persistent ? kStoreClocks + kStoreClocksPerToken * width
                                  : kInboxClocks + kClocksPerPart * plan.ways * plan.split_k +
                                        kInboxClocksPerToken * width + remote * kRemoteClocksPerToken * width;
  const float rounds = waves / resident, restarts = persistent ? 0 : rounds - 1;
  const float finishes = cut > 0 ? (tiles - cut) / slots + piece_waves : rounds;
  const float busy_us =
      (rounds * loop + (finishes - 1) * finish + restarts * kRestartClocks) / card.clock_mhz;
  const float adding_us =
      cut > 0 ? kAddPartsUs + kAddUsPerPart * plan.k_parts +
                    kAddUsPerMegabyte * 1e-6f *
                        parts_bytes(cut, plan.k_parts, plan.rows, std::min(plan.tokens, shape.m))
              : 0;
  return kStartUs - sharing * kSharingGainUs + kMulticastUs * (plan.multicast - 1) + fp8 * load.rounding_us +
         std::max(busy_us, load.memory_us) + finish / card.clock_mhz + adding_us;
}

}  // namespace

void offer_stream(const Card& card, const Shape& shape, const Offer& offer) {
  const Load load(card, shape);
  const int tokens = round_up(int(ceil_ratio(load.rows_each, ceil_ratio(load.rows_each, 32))), 8);
  if (load.rows_each > 64 || shape.k % 64 || !fits_grid_y(shape, tokens)) return;
  for (int groups = 1; groups <= 8; ++groups) {
    for (int warps = 8; warps <= stream_max_warps(tokens); warps += 4)
      for (const int split : {1, 2, 4}) {
        if (split > shape.k_tiles() || !card.cluster_sms[split - 1] ||
            (warps > 8 && warps / groups == 8 / groups))
          break;
        Plan plan{.kernel = Kernel::kStream,
                  .rows = groups * kGroupRows,
                  .tokens = tokens,
                  .split_k = split,
                  .ways = warps / groups};
        const int stage_tiles = stream_stage_tiles(plan.rows, plan.ways);
        plan.stages =
            fit_stages(plan.ways / stage_tiles, ceil_div(shape.k_tiles(), split * stage_tiles),
                       half_of_smem(card.smem_bytes), [&](int stages) {
                         return StreamSmem(shape.format, plan.rows, stream_box_tokens(shape.m, tokens),
                                           plan.ways, split, stages)
                             .total;
                       });
        if (!plan.stages) continue;
        plan.microseconds = stream_microseconds(card, shape, load, plan);
        offer(plan);
      }
  }
}

void offer_wgmma(const Card& card, const Shape& shape, bool fp8, const Offer& offer) {
  const Load load(card, shape);
  const int batches_per_tile = fp8 ? 1 : 2;
  // An E4M3 GEMM starts beside the rounding kernel, so it leaves that some room.
  const int smem_limit = card.smem_bytes - (fp8 ? 4608 : 0);
  const auto offer_stages = [&](Plan plan, bool sharing) {
    const bool persistent = wgmma_is_persistent(plan.ways * plan.split_k, shape.n);
    const int unit = plan.ways > 1 ? plan.ways * batches_per_tile : 1;
    plan.stages =
        fit_stages(unit, kMaxStages, sharing ? half_of_smem(card.smem_bytes) : smem_limit, [&](int stages) {
          return WgmmaSmem(shape.format, fp8, plan.rows, plan.tokens, plan.ways, plan.split_k, stages,
                           persistent)
              .total;
        });
    // A way reads its next stage before it frees the last.
    if (plan.stages < std::max(3, 2 * plan.ways)) return;
    plan.microseconds = wgmma_microseconds(card, shape, load, plan, persistent, sharing);
    offer(plan);
  };

  for (int tokens = 64; tokens <= 256 && (tokens == 64 || tokens - 32 < load.rows_each); tokens += 32) {
    const int most = wgmma_max_warpgroups(fp8, tokens);
    for (int rows = 64; rows <= 64 * most; rows += 64) {
      const float tiles = ceil_div(shape.n, rows) * load.token_tiles(tokens);
      const Kernel kernel = fp8 ? Kernel::kWgmmaFp8 : Kernel::kWgmma;
      const int64_t input_bytes = fp8 ? fp8_input_bytes(shape.m, shape.k_tiles()) : 0;
      const int cut = shape.experts || !wgmma_is_persistent(1, shape.n)
                          ? 0
                          : int64_t(ceil_div(shape.n, rows)) * ceil_div(shape.m, tokens) % card.sms;
      for (int parts = 2; cut && parts <= std::min(16, shape.k_tiles() / 2) && cut * parts <= 2 * card.sms;
           ++parts) {
        offer_stages({.kernel = kernel,
                      .rows = rows,
                      .tokens = tokens,
                      .scratch_bytes = input_bytes + parts_bytes(cut, parts, rows, tokens),
                      .k_parts = parts},
                     false);
      }
      for (int ways = 1; ways <= 3 && rows / 64 * ways <= most; ++ways) {
        for (int split = 1; split <= kMaxCluster && split * ways <= shape.k_tiles(); ++split) {
          if (split > 1 && tiles * split > 4 * card.sms) break;
          for (int multicast = 1; multicast <= (split == 1 && ways == 1 && tokens >= 128 ? 2 : 1);
               ++multicast) {
            if (!card.cluster_sms[split * multicast - 1]) continue;
            const Plan plan{.kernel = kernel,
                            .rows = rows,
                            .tokens = tokens,
                            .split_k = split,
                            .multicast = multicast,
                            .scratch_bytes = input_bytes,
                            .ways = ways};
            offer_stages(plan, false);
            if (!fp8 && tokens == kWgmmaSharingTokens && rows * ways <= 128) offer_stages(plan, true);
          }
        }
      }
    }
  }
}

}  // namespace tcgen
