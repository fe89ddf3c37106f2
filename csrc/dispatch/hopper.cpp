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

float stream_microseconds(const Card& card, const Shape& shape, const Load& load, const Plan& plan,
                          bool alone) {
  constexpr float kGapUs = 1.13;
  constexpr float kAloneUs = 0.502;
  constexpr float kAloneMemoryUs = 1.5;
  constexpr float kFinishUsPerWay = 0.00464;
  constexpr float kShallowUsPerLap = 0.378;
  constexpr float kSplitUs = 0.47;
  constexpr float kFinishUsPerBlock = 0.0536;
  constexpr float kStepClocks = 546.5;
  constexpr float kStepClocksPerBlock = 65;
  constexpr float kLoneWarp = 1.5;
  constexpr float kFourWarps = 0.947;
  constexpr float kSmBytesPerClock = 42.9;
  constexpr float kRingLatencyClocks = 4270;
  constexpr float kOddRound = 0.481;
  constexpr float kPairedUs = 1.43;
  constexpr float kWideSlowdown = 0.179;
  constexpr float kIssueClocks = 221;
  constexpr float kIssueClocksPerCopy = 92.5;
  const int groups = plan.rows / kGroupRows, blocks = plan.tokens / 8,
            k_tiles = ceil_div(shape.k_tiles(), plan.split_k);
  const float ctas = ceil_div(shape.n, plan.rows) * load.token_tiles(plan.tokens) * plan.split_k;
  const float per_sm = ceil_ratio(ctas, card.cluster_sms[plan.split_k - 1]);
  const float resident = std::min(per_sm, 2.0f - alone), depth = ceil_ratio(resident * groups * plan.ways, 4);
  const float step = (kStepClocks + kStepClocksPerBlock * (blocks - 1)) *
                     std::max(depth * (depth > 2 ? kFourWarps : 1), kLoneWarp);
  const float multiplying = ceil_div(k_tiles, plan.ways) * step;
  const int bytes =
      weight_stage_bytes(shape.format, plan.rows) + stream_box_tokens(shape.m, plan.tokens) * kTileK * 2;
  const int stage_tiles = stream_stage_tiles(plan.rows, plan.ways), held = plan.stages * stage_tiles;
  const float issuing = k_tiles * (kIssueClocks + kIssueClocksPerCopy * groups) / stage_tiles;
  const float loading =
      std::max(resident * k_tiles * bytes / kSmBytesPerClock, kRingLatencyClocks * (k_tiles - held) / held);
  // With one stage for each way, nothing is loaded while they multiply.
  const float stalls_us =
      blocks > 1 && held == plan.ways ? kShallowUsPerLap * (ceil_div(k_tiles, held) - 1) : 0;
  const float finish_us = kFinishUsPerBlock * blocks +
                          kFinishUsPerWay * plan.ways * plan.split_k * (blocks - 1) +
                          kSplitUs * std::log2(plan.split_k);
  const float cta_us = overlapped(overlapped(multiplying, issuing), loading) / card.clock_mhz + kGapUs +
                       kAloneUs * alone + stalls_us + finish_us;
  const float busy_us =
      (per_sm + kOddRound * (per_sm > 2 && !alone)) / resident * cta_us + kPairedUs * (resident > 1);
  const float memory_us = alone ? load.memory_us + kAloneMemoryUs
                                : load.memory_us * (1 + kWideSlowdown * std::max(blocks - 2, 0));
  // The ring decouples the two, so they overlap better than elsewhere.
  return std::sqrt(overlapped(double(busy_us) * busy_us, double(memory_us) * memory_us));
}

float wgmma_microseconds(const Card& card, const Shape& shape, const Load& load, const Plan& plan,
                         bool persistent, bool sharing) {
  constexpr float kStartUs = 0.438;
  constexpr float kSharingGainUs = 0.479;
  constexpr float kSharingSlowdown = 0.0406;
  constexpr float kLargeClusterUs = 0.0977;
  constexpr float kWaitingShare = 0.0454;
  constexpr float kLoneLastWave = 0.429;
  constexpr float kTensorClocksPerToken = 1.76;
  constexpr float kClocksPerToken = 0.664;
  constexpr float kLoneClocksPerToken = 0.546;
  constexpr float kDecode16Clocks = 163;
  constexpr float kDecode8Clocks = 238;
  constexpr float kLone16Clocks = 291;
  constexpr float kLone8Clocks = 370;
  constexpr float kIdleSmGain = 0.0187;
  constexpr float kInflowBytesPerClock = 152;
  constexpr float kMulticastGain = 0.487;
  constexpr float kMulticastUs = 2.04;
  constexpr float kStageLatencyClocks = 1440;
  constexpr float kStoreClocks = 1610;
  constexpr float kStoreClocksPerToken = 10.2;
  constexpr float kInboxClocks = 1930;
  constexpr float kInboxClocksPerToken = 7.93;
  constexpr float kRemoteClocksPerToken = 23;
  constexpr float kRestartClocks = 4660;
  constexpr float kClocksPerPart = 305;
  constexpr float kClocksPerLine = 0.611;
  constexpr float kAddPartsUs = 1.49;
  constexpr float kAddUsPerPart = 0.216;
  constexpr float kAddUsPerMegabyte = 0.415;
  const bool fp8 = plan.kernel == Kernel::kWgmmaFp8;
  const int cluster = plan.split_k * plan.multicast, slots = card.cluster_sms[cluster - 1] / cluster;
  const float tiles = ceil_div(shape.n, plan.rows * plan.multicast) * load.token_tiles(plan.tokens);
  // With parts, the whole waves come first and the last `cut` tiles follow in pieces.
  const float cut = plan.k_parts > 1 ? std::fmod(tiles, slots) : 0,
              piece_waves = ceil_ratio(cut * plan.k_parts, slots);
  // In large clusters, CTAs that can share an SM do so even while others are idle.
  const float waves = std::max(ceil_ratio(tiles - cut, slots), 2.0f * (sharing && cluster > 2)) +
                      piece_waves * ceil_div(shape.k_tiles(), plan.k_parts) / shape.k_tiles();
  const float resident = sharing ? std::min(waves, 2.0f) : 1;
  const float tokens = plan.tokens, warpgroups = plan.rows / 64 * plan.ways * resident;

  // Part of a wgmma's time adds to the decoding; a guess is that they compete for the registers' ports.
  // Near the tensor cores' limit the clock falls, and idle SMs give some of that back.
  const float idle = 1 - tiles * cluster / (waves * card.sms);
  const float tensor = warpgroups * kTensorClocksPerToken * tokens * (1 - kIdleSmGain * std::max(idle, 0.0f));
  const float issuing = warpgroups * (kClocksPerToken * tokens + (fp8 ? kDecode8Clocks : kDecode16Clocks));
  const float working = std::sqrt(overlapped(tensor * tensor, issuing * issuing));
  const float waiting = (fp8 ? kLone8Clocks : kLone16Clocks) + kLoneClocksPerToken * tokens;
  const float bytes = std::min<float>(tokens, shape.m) * 128 * (1 - kMulticastGain * (plan.multicast - 1)) +
                      weight_stage_bytes(shape.format, plan.rows) / (fp8 ? 1 : 2);
  const float loading =
      plan.ways *
      std::max(resident * bytes / kInflowBytesPerClock,
               kStageLatencyClocks /
                   (plan.stages * (fp8 ? 1 : 2) / wgmma_stages_per_tile(fp8, plan.tokens) - plan.ways));
  const int batches = ceil_div(ceil_div(shape.k_tiles(), plan.split_k), plan.ways) * (fp8 ? 1 : 2);
  const float loop = batches * (1 + kSharingSlowdown * sharing) *
                     (overlapped(overlapped(working + kWaitingShare * waiting, waiting), loading) +
                      kClocksPerLine * plan.ways * resident * bytes / 128);

  const float width = tokens * warpgroups, remote = 1 - 1.0f / plan.split_k;
  const float finish = persistent ? kStoreClocks + kStoreClocksPerToken * width
                                  : kInboxClocks + kClocksPerPart * plan.ways * plan.split_k +
                                        kInboxClocksPerToken * width + remote * kRemoteClocksPerToken * width;
  const bool ends_alone = sharing && waves > 2 && std::fmod(waves, 2) > 0;
  const float rounds = (waves + kLoneLastWave * ends_alone) / resident,
              restarts = persistent ? 0 : rounds - 1;
  const float finishes = cut > 0 ? (tiles - cut) / slots + piece_waves : rounds;
  const float busy_us =
      (rounds * loop + (finishes - 1) * finish + restarts * kRestartClocks) / card.clock_mhz;
  const float adding_us =
      cut > 0 ? kAddPartsUs + kAddUsPerPart * plan.k_parts +
                    kAddUsPerMegabyte * 1e-6f *
                        parts_bytes(cut, plan.k_parts, plan.rows, std::min(plan.tokens, shape.m))
              : 0;
  const float starting_us = kStartUs - sharing * kSharingGainUs + kLargeClusterUs * (cluster > 2) +
                            kMulticastUs * (plan.multicast - 1) + fp8 * load.rounding_us;
  return starting_us + std::sqrt(overlapped(busy_us * busy_us, load.memory_us * load.memory_us)) +
         finish / card.clock_mhz + adding_us;
}

}  // namespace

void offer_stream(const Card& card, const Shape& shape, const Offer& offer) {
  const Load load(card, shape);
  const int tokens = round_up(int(ceil_ratio(load.rows_each, ceil_ratio(load.rows_each, 32))), 8);
  if (load.rows_each > 64 || shape.k % 64 || !fits_grid_y(shape, tokens)) return;
  const int half = half_of_smem(card.smem_bytes);
  // With fewer tokens memory is the limit, and the next kernel's early loads are worth more than warps.
  const bool may_be_alone = tokens > 16 && shape.m <= tokens && !shape.experts;
  const auto offer_stages = [&](Plan plan, bool alone) {
    const int stage_tiles = stream_stage_tiles(plan.rows, plan.ways),
              warps = plan.rows / kGroupRows * plan.ways;
    const auto bytes = [&](int stages) {
      return StreamSmem(shape.format, plan.rows, stream_box_tokens(shape.m, tokens), plan.ways, plan.split_k,
                        stages)
          .total;
    };
    plan.stages = fit_stages(plan.ways / stage_tiles, ceil_div(shape.k_tiles(), plan.split_k * stage_tiles),
                             alone ? card.smem_bytes : half, bytes);
    const bool shares = warps <= stream_sharing_warps(tokens) && bytes(plan.stages) <= half;
    if (!plan.stages || plan.ways % stage_tiles || shares == alone) return;
    plan.microseconds = stream_microseconds(card, shape, load, plan, alone);
    offer(plan);
  };
  for (int groups = 1; groups <= 8; ++groups) {
    for (int warps = 8; warps <= (may_be_alone ? kStreamMaxWarps : stream_sharing_warps(tokens));
         warps += 4) {
      if (warps > 8 && warps / groups == (warps - 4) / groups) continue;
      for (int split = 1; split <= std::min(4, shape.k_tiles()) && card.cluster_sms[split - 1]; split *= 2) {
        const Plan plan{.kernel = Kernel::kStream,
                        .rows = groups * kGroupRows,
                        .tokens = tokens,
                        .split_k = split,
                        .ways = warps / groups};
        offer_stages(plan, false);
        if (may_be_alone) offer_stages(plan, true);
      }
    }
  }
}

void offer_wgmma(const Card& card, const Shape& shape, bool fp8, const Offer& offer) {
  const Load load(card, shape);
  // An E4M3 GEMM starts beside the rounding kernel, so it leaves that some room.
  const int smem_limit = card.smem_bytes - (fp8 ? 4608 : 0);
  const auto offer_stages = [&](Plan plan, bool sharing) {
    const bool persistent = wgmma_is_persistent(plan.ways * plan.split_k, shape.n);
    const int unit = plan.ways > 1 ? plan.ways * wgmma_stages_per_tile(fp8, plan.tokens) : 1;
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

  for (int tokens = kWgmmaMinTokens; tokens <= kWgmmaMaxTokens; tokens += kWgmmaTokenStep) {
    // A wider tile is of use only if fewer of them will do.
    const int narrower = tokens - kWgmmaTokenStep;
    if (narrower >= kWgmmaMinTokens && load.token_tiles(tokens) == load.token_tiles(narrower)) continue;
    if (narrower >= std::max<float>(load.rows_each, kWgmmaMinTokens)) break;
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
      for (int ways = 1; ways <= 4 && rows / 64 * ways <= most; ++ways) {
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
            if (!fp8 && tokens <= kWgmmaSharingTokens && rows * ways <= 128) offer_stages(plan, true);
          }
        }
      }
    }
  }
}

}  // namespace tcgen
