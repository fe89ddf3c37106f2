// Hopper's GEMM, for 16-bit and for E4M3 input.
//
// Decoded weights are wgmma's register operand (64 rows per warpgroup) and tokens its shared-memory operand,
// so a weight is decoded once for up to 256 tokens and the tile can be as narrow as 32 tokens.
//
// Roles: one to four consumer warpgroups, then a producer warpgroup in which one thread loads inputs, one
// weights, and two warps brief the consumers on their next tile. A batch is four wgmmas, over 128 bytes of
// each token, and a consumer decodes the next batch while the last one runs. A ring stage holds a k tile of
// both operands. Wide 16-bit tiles take two stages for one, and the weights arrive with the first.
//   stage full   each loader's expect_tx, then the bytes of all copies
//   stage empty  every consumer warp of each CTA that shares the input
//   brief full   the briefing threads; again, on a second barrier, for what the epilogue needs
//   brief empty  the consumer threads, once the tile is stored
//
// A cluster is `split_k` x `multicast` CTAs. Those with one K range take neighbouring row tiles and each load
// half of the tokens for both. Those with one row tile add up their fp32 sums, in a fixed order, through
// distributed shared memory. A CTA that owns whole sums is persistent and stores them by TMA.
// Clusters of more than two cannot use every SM, so the tiles of a last, partial wave may instead be cut
// along K into parts (gemm/parts.cuh).
#include "common/ring.cuh"
#include "common/tensor_map.cuh"
#include "gemm/kernels.h"
#include "gemm/parts.cuh"
#include "gemm/sizes.h"
#include "gemm/wgmma_loop.cuh"
#include "gemm/wgmma_store.cuh"
#include "gemm/wgmma_tiles.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tcgen::cuda {
namespace {

using namespace hopper;

// How the ring first fills, as measured on an H100: so much at once, then so much slower than memory could.
constexpr int kHeadStartBytes = 28 * 1024;
constexpr float kPaceSlack = 1.4f;
constexpr int kTokenTilesInFlight = 4;

template <class C>
__device__ __forceinline__ void load_input(const Params& p, Walk walk, Work work, uint32_t smem, Ring ring) {
  ptx::prefetch_tensormap(&p.input);
  ptx::griddepcontrol_wait();
  if (p.releases_early) ptx::griddepcontrol_launch_dependents();
  const int first = walk.pair_rank * p.tokens / 2;
  do {
    if (!ptx::elect_sync()) continue;
#pragma unroll 1
    for (int k = work.k_tiles.begin * kTileK; k < work.k_tiles.end * kTileK; ring.advance()) {
      ring.wait_empty();
      const uint32_t full = ring.full_barrier();
      uint32_t to = smem + ring.stage() * p.smem.input_stage;
      ptx::mbarrier_arrive_expect_tx(full, C::kBatchesPerStage * p.box_bytes);
#pragma unroll
      for (int batch = 0; batch < C::kBatchesPerStage;
           ++batch, to += p.tokens * 128, k += kTileK / C::kBatchesPerTile) {
        if (p.multicast == 1) {
          ptx::tma_load_2d(to, &p.input, k, work.tokens.begin, full);
        } else {
          ptx::tma_load_2d_multicast(to + first * 128, &p.input, k, work.tokens.begin + first, full,
                                     3 << 2 * walk.k_part);
        }
      }
    }
  } while (walk.next(p, work));
}

template <class C>
__device__ __forceinline__ void load_weights(const Params& p, Walk walk, Work work, uint32_t smem,
                                             Ring ring) {
  const Weights& weights = p.problem.weights;
  const int buffer_bytes = weight_stage_bytes(C::kFormat, p.rows);
  ptx::prefetch_tensormap(&p.weights);
  if (!p.problem.offsets && ptx::elect_sync()) {
#pragma unroll 1
    for (int row = 0; row < p.rows && !p.weights_ready; row += kGroupRows) {
      const int group =
          min(stored_row<kGroupRows>(p.problem, work.first_row + row) / kGroupRows, weights.groups() - 1);
      const uint8_t* tiles = group_tiles(weights, 0, group, C::kTileBytes);
      ptx::prefetch_l2(weights.rows + group * kGroupRows, kGroupRows * sizeof(RowInfo));
      ptx::prefetch_l2(tiles + int64_t(work.k_tiles.begin) * C::kTileBytes,
                       min(p.head_start, work.k_tiles.size()) * C::kTileBytes);
    }
  }
  if (!p.weights_ready) ptx::griddepcontrol_wait();
  // Until the first input is here, the ring fills no faster than memory delivers. All at once, the weights
  // would queue ahead of that input, and of the previous kernel's last loads.
  const uint32_t first_stage = ring.full_barrier();
  int buffer = 0;
  bool paced = true;
  do {
    if (!ptx::elect_sync()) continue;
    const int group = work.expert * weights.groups() + stored_row(p.problem, work.first_row) / kGroupRows;
#pragma unroll 1
    for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile) {
      if (paced && buffer >= p.head_start) {
        const uint32_t start = clock();
        while ((paced = !ptx::mbarrier_test_wait(first_stage, 0)) &&
               uint32_t(clock()) - start < p.pace_clocks) {
        }
      }
      ring.wait_empty();
      ptx::mbarrier_arrive_expect_tx(ring.full_barrier(), buffer_bytes);
      const uint32_t to = smem + p.smem.weights + buffer * buffer_bytes;
      const int line = k_tile * (C::kTileBytes / 128);
      ptx::tma_load_3d(to, &p.weights, 0, line, group, ring.full_barrier());
      if (p.problem.gate)
        ptx::tma_load_3d(to + buffer_bytes / 2, &p.weights, 0, line, group + weights.groups() / 2,
                         ring.full_barrier());
      ring.advance();
      if (++buffer == p.smem.weight_buffers) buffer = 0, paced = false;
      if constexpr (C::kStagesPerTile == 2) {
        ring.wait_empty();
        ptx::mbarrier_arrive(ring.full_barrier());
        ring.advance();
      }
    }
  } while (walk.next(p, work));
}

template <class C>
__device__ __forceinline__ void consume(const Params& p, uint8_t* memory, Ring ring, Ring briefs, int warp) {
  const uint32_t smem = ptx::shared_address(memory);
  const auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };
  const int way = uniform(divide_small(warp, p.rows / 16)), strip = warp - way * (p.rows / 16);
  const int row = 16 * strip + threadIdx.x % 32 / 4;
  Multiplier<C> multiplier(p, Walk(p).k_part * p.multicast, smem, ring, strip, way);

  for (int turn = 0;; ptx::mbarrier_arrive(briefs.empty_barrier()), briefs.advance()) {
    briefs.wait_full();
    const Brief brief(p, memory, briefs);
    const int tokens = uniform(brief.work->tokens.size());
    if (tokens == 0) break;
    const int k_tiles = uniform(divide_small(brief.work->k_tiles.size() - way + p.ways - 1, p.ways));
    typename C::Sums sums = {};
    ptx::pin(sums);
    multiplier.run(sums, {{.top_scale = brief.top_scales[row]}, {.top_scale = brief.top_scales[row + 8]}},
                   k_tiles, tokens);

    // This also says that the previous kernel has ended.
    ptx::mbarrier_wait(epilogue_barrier(briefs), briefs.lap());
    if (!p.tma_store) return reduce_tile<C>(p, brief, sums, smem, strip, way);
    const Work work = *brief.work;
    if (work.slot >= 0) {
      float4* part = p.parts.at(work.slot, 0, strip);
#pragma unroll
      for (int block = 0; block < C::kTokens / 8; ++block, part += 32 * p.parts.strips)
        if (8 * block < tokens) ptx::st_global_v4(part, sums[block]);
    } else if ((C::kFp8 ? p.problem.dtype : C::kDtype) == Dtype::kBf16) {
      store_tile<C, Dtype::kBf16>(p, work, sums, brief.terms[row], brief.terms[row + 8], brief.input_scales,
                                  smem, warp, turn);
    } else {
      store_tile<C, Dtype::kFp16>(p, work, sums, brief.terms[row], brief.terms[row + 8], brief.input_scales,
                                  smem, warp, turn);
    }
  }
  // Shared memory must outlive the stores' reads and the other CTA's arrivals.
  if (p.multicast > 1) ptx::barrier_cluster_arrive_relaxed();
  ptx::cp_async_bulk_wait_group_read<0>();
  if (p.multicast > 1) ptx::barrier_cluster_wait();
}

template <class C>
__global__ void __launch_bounds__(C::kMaxThreads, C::kCtasPerSm)
    wgmma_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), strips = p.rows / 16,
            consumer_warps = strips * p.ways;
  const uint32_t barriers = ptx::shared_address(smem) + p.smem.barriers;
  const Ring ring(barriers, p.stages), briefs(barriers + p.stages * Ring::kBytesPerStage, WgmmaSmem::kBriefs);
  // A warp's lanes would set up barriers one after the other, so each warp takes a few.
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int stage = warp; stage < p.stages; stage += consumer_warps + 4)
      ring.init_stage(stage, 2, strips * p.multicast);
    if (warp < strips) ptx::mbarrier_init(team_barrier(p, ptx::shared_address(smem), warp), 1);
    // The two stages past the ring's end lend their full barriers to the epilogue.
    if (warp >= consumer_warps) briefs.init_stage(warp % 4, kBriefingThreads, 32 * consumer_warps);
    ptx::fence_mbarrier_init();
  }
  if (p.multicast > 1) ptx::barrier_cluster_arrive_relaxed();
  const Walk walk(p);
  const Work work = walk.work(p);
  if (p.multicast > 1) ptx::barrier_cluster_wait();
  if (work.tokens.size() == 0) return;
  __syncthreads();

  if (warp >= consumer_warps) {
    ptx::setmaxnreg_dec<C::kProducerRegisters>();
    if (warp == consumer_warps) {
      load_input<C>(p, walk, work, ptx::shared_address(smem), ring);
    } else if (warp == consumer_warps + 1) {
      load_weights<C>(p, walk, work, ptx::shared_address(smem), ring);
    } else {
      write_briefs<C>(p, walk, work, smem, briefs);
    }
  } else {
    ptx::setmaxnreg_inc<C::kConsumerRegisters>();
    consume<C>(p, smem, ring, briefs, warp);
  }
}

template <class C>
void launch_wgmma(const Call& call, const Launch& how, const Params& p) {
  launch<wgmma_kernel<C>>(how, p);
  if (p.parts.tiles) add_parts<typename C::Decoder>(call, p.parts, p.order, p.input_scales);
}

}  // namespace

void run_wgmma(const Call& call) {
  const Plan& plan = call.plan;
  const Problem& problem = call.problem;
  const Weights& weights = problem.weights;
  const bool fp8 = plan.kernel == Kernel::kWgmmaFp8;
  const bool persistent = wgmma_is_persistent(plan.ways * plan.split_k, weights.n);
  Params p{.problem = problem,
           .order = {ceil_div(weights.n, plan.rows * plan.multicast),
                     count_token_tiles(problem.m, problem.experts, plan.tokens),
                     problem.offsets ? 1 : kTokenTilesInFlight},
           .smem = WgmmaSmem(weights.format, fp8, plan.rows, plan.tokens, plan.ways, plan.split_k,
                             plan.stages, persistent),
           .tokens = plan.tokens,
           .split_k = plan.split_k,
           .rows = plan.rows,
           .ways = plan.ways,
           .stages = plan.stages,
           .multicast = plan.multicast,
           .tma_store = persistent,
           .weights_ready = call.weights_ready || fp8};
  const int whole_tiles =
      plan.k_parts > 1 ? p.order.count() / call.card.sms * call.card.sms : p.order.count();
  p.parts = make_parts(call, whole_tiles, p.order.count() - whole_tiles);
  p.cut_tiles = std::max(p.parts.tiles, 1);
  // After an E4M3 GEMM most likely comes another rounding kernel, which starts early only for a few rows.
  p.releases_early = !fp8 || p.parts.tiles || rounds_in_one_wave(call);
  p.items = whole_tiles + p.parts.tiles * p.parts.count;
  // Rows past the input's end cost TMA more than real ones.
  const int box_tokens = plan.multicast == 1 ? std::min(plan.tokens, problem.m) : plan.tokens;
  p.box_bytes = box_tokens * 128;
  const Input input = prepare_input(call);
  const int element = fp8 ? 1 : 2;
  p.input = tensor_map(input.bytes,
                       {{input.row_bytes / element, element, 128 / element},
                        {problem.m, input.stride_bytes, box_tokens / plan.multicast}},
                       CU_TENSOR_MAP_SWIZZLE_128B);
  p.input_scales = input.scales;
  const int lines = tile_bytes(weights.format) / 128;
  p.weights =
      tensor_map(weights.tiles,
                 {{128, 1, 128},
                  {weights.k_tiles * lines, 128, lines},
                  {int64_t(problem.experts) * weights.groups(), int64_t(weights.k_tiles) * lines * 128,
                   plan.rows / kGroupRows / (problem.gate ? 2 : 1)}},
                 CU_TENSOR_MAP_SWIZZLE_NONE);
  const int cluster = plan.split_k * plan.multicast;
  const bool sharing = !fp8 && plan.tokens <= kWgmmaSharingTokens && plan.rows * plan.ways <= 128 &&
                       p.smem.total <= half_of_smem(call.card.smem_bytes);
  int clusters = p.items;
  if (p.tma_store) {
    if (!problem.gate)
      p.output = tensor_map(
          problem.out, {{weights.n, 2, 64}, {problem.m, int64_t(weights.n) * 2, WgmmaSmem::kStoreTokens}},
          CU_TENSOR_MAP_SWIZZLE_128B, problem.dtype);
    clusters = std::min(clusters, call.card.cluster_sms[cluster - 1] / cluster * (sharing ? 2 : 1));
  }
  const int buffer_bytes = weight_stage_bytes(weights.format, plan.rows);
  const int streams =
      ceil_div(clusters * cluster, problem.offsets ? 1 : std::min(p.order.token_tiles, kTokenTilesInFlight));
  p.head_start = std::max(1, kHeadStartBytes / buffer_bytes);
  p.pace_clocks =
      kPaceSlack * buffer_bytes * streams * call.card.clock_mhz / (1000.0f * call.card.memory_gb_per_s);
  const Launch how{.grid = dim3(clusters * cluster),
                   .threads = 2 * plan.rows * plan.ways + 128,
                   .smem_bytes = p.smem.total,
                   .cluster = cluster,
                   .overlap = true,
                   .stream = call.stream};
  const auto launch_for = [&](auto operand, auto format) {
    constexpr bool kFp8 = operand() == Operand::kE4m3;
    if constexpr (!kFp8) {
      if (sharing) return launch_wgmma<Config<operand(), format(), kWgmmaSharingTokens, 2>>(call, how, p);
    }
    select<64, 128, 192, 256>(round_up(plan.tokens, kWgmmaTokenClass), [&](auto tokens) {
      launch_wgmma<Config<operand(), format(), tokens()>>(call, how, p);
    });
  };
  const Operand operand = fp8                             ? Operand::kE4m3
                          : problem.dtype == Dtype::kBf16 ? Operand::kBf16
                                                          : Operand::kFp16;
  select<Operand::kBf16, Operand::kFp16, Operand::kE4m3>(operand, [&](auto operand) {
    select_format(weights.format, [&](auto format) { launch_for(operand, format); });
  });
}

}  // namespace tcgen::cuda
