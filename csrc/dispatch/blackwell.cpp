// The plans of the FP4 x FP4 kernels. Nothing here was timed on Blackwell: the tensor rates are the
// data sheets', and the other constants are guesses fitted to published figures (docs/blackwell.md).
#include "dispatch/families.h"
#include "gemm/fp4_tiling.h"

namespace tcgen {
namespace {

struct Rates {
  float products_per_clock;  // of one SM's tensor cores
  float l2_bytes_per_clock;  // into one SM, while all are loading
  float outputs_per_clock;   // of one SM's epilogue
  bool hides_epilogue;       // behind the next job's main loop
};

constexpr Rates kSm100{16384, 48, 16, true};
constexpr Rates kSm120{2048, 16, 16, false};

constexpr float kLaunchMicroseconds = 3.5f;  // both kernels, overlapped, and the first loads
constexpr float kSplitMicroseconds = 1.5f;   // a round trip through L2 and a counter
constexpr float kLoneSmBytesPerClock = 48;   // from L2, while most other SMs are idle
constexpr int kSplits[] = {1, 2, 3, 4, 6, 8};

// Completes `plan` and offers it, for each split of K that could help. A step is one stage's worth of K.
void offer_splits(const Card& card, const Shape& shape, const Rates& rates, Plan plan, int step_k_tiles,
                  int step_bytes, bool may_split, const Offer& offer) {
  const int experts = std::max(shape.experts, 1), steps = ceil_div(shape.k_tiles(), step_k_tiles);
  const int workers = card.cluster_sms[plan.multicast - 1] / plan.multicast;
  const float bytes_per_microsecond = 850.0f * card.memory_gb_per_s;
  const float weight_bytes =
      float(std::min(experts, shape.m)) * shape.n * shape.k_tiles() * tile_bytes(shape.format) / kGroupRows;
  const float rounding = 2.56f * shape.m * shape.k / bytes_per_microsecond;
  const float streaming = (weight_bytes + 2.0f * shape.m * shape.n) / bytes_per_microsecond;
  const float outputs = plan.rows * plan.tokens;
  const float tensor_clocks = outputs * step_k_tiles * kTileK / rates.products_per_clock;
  const float epilogue_clocks = outputs / rates.outputs_per_clock;

  for (const int split : kSplits) {
    const Fp4Tiling tiling = fp4_tiling(shape.format, shape.m, shape.n, shape.k_tiles(), experts,
                                        plan.multicast * plan.rows, plan.tokens, split);
    const int64_t jobs = int64_t(tiling.order.row_tiles) * tiling.order.token_tiles * split;
    if (!workers || jobs > INT32_MAX) return;
    if (split > 1 && (!may_split || split > steps || jobs > 2 * workers)) return;
    const float idle_gain = std::max(1.0f, float(workers) / jobs);
    const float load_clocks =
        step_bytes / std::min(kLoneSmBytesPerClock, rates.l2_bytes_per_clock * idle_gain);
    const float step_clocks = std::max(tensor_clocks, load_clocks);
    const float waves = ceil_div(jobs, workers), loop_clocks = ceil_div(steps, split) * step_clocks;
    const float job_clocks =
        rates.hides_epilogue ? std::max(loop_clocks, epilogue_clocks) : loop_clocks + epilogue_clocks;
    const float clocks = (waves - 1) * job_clocks + loop_clocks;
    const float adding = split > 1 ? kSplitMicroseconds + (split + 1) * outputs * 4 / 64 / card.clock_mhz : 0;
    plan.split_k = split;
    plan.scratch_bytes = tiling.scratch_bytes();
    plan.microseconds = kLaunchMicroseconds + rounding + std::max(clocks / card.clock_mhz, streaming) +
                        epilogue_clocks / card.clock_mhz + waves * adding;
    offer(plan);
  }
}

void offer_tcgen05(const Card& card, const Shape& shape, const Offer& offer) {
  using namespace sm100;
  for (int ctas = 1; ctas <= (shape.n > kCtaRows ? 2 : 1); ++ctas) {
    for (int tokens = ctas * kTokenStep; tokens <= kMaxTokens && tokens - kTokenStep < shape.m;
         tokens += kTokenStep) {
      const Stage stage(Fp4Tiling{.format = shape.format, .rows = ctas * kCtaRows, .tokens = tokens});
      const int stages = std::min(kMaxStages, (card.smem_bytes - kFixedSmemBytes) / stage.bytes);
      const int fetched = stage.input_scales + (stage.bytes - stage.input_scales) / ctas;
      const Plan plan{.kernel = Kernel::kTcgen05,
                      .rows = kCtaRows,
                      .tokens = tokens,
                      .multicast = ctas,
                      .stages = stages};
      if (stages >= 2) offer_splits(card, shape, kSm100, plan, kStageKTiles, fetched, ctas == 1, offer);
    }
  }
}

void offer_mma_fp4(const Card& card, const Shape& shape, const Offer& offer) {
  using namespace sm120;
  for (const TileShape& tile : kTileShapes) {
    const Stage stage(shape.format, tile.rows, tile.tokens);
    const int stages = std::min(kMaxStages, (card.smem_bytes - kBarrierBytes) / stage.bytes);
    const Plan plan{.kernel = Kernel::kMmaFp4, .rows = tile.rows, .tokens = tile.tokens, .stages = stages};
    if (stages >= 2)
      offer_splits(card, shape, kSm120, plan, 1, stage.payload, tile.tokens <= kMaxSplitTokens, offer);
  }
}

}  // namespace

void offer_fp4(const Card& card, const Shape& shape, const Offer& offer) {
  if (!card.native || !card.trusts_fp4 || shape.activation_bits > 4) return;
  if (card.sm / 10 == 10 || card.sm / 10 == 11) offer_tcgen05(card, shape, offer);
  if (card.sm / 10 == 12) offer_mma_fp4(card, shape, offer);
}

}  // namespace tcgen
