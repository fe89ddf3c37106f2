// Hopper's GEMM, for 16-bit and for E4M3 input.
//
// Decoded weights are wgmma's register operand (64 rows per warpgroup) and tokens its shared-memory operand,
// so a weight is decoded once for up to 256 tokens and the tile can be as narrow as 64 tokens.
//
// Roles: one to four consumer warpgroups, then a producer warpgroup in which one thread loads inputs and one
// weights. A ring stage holds 128 bytes of each token: one batch of four wgmmas. A consumer decodes the next
// batch while the last one runs. A k tile of weights arrives with its first stage (of two, for 16-bit input).
//   full   each loader's expect_tx, then the bytes of all copies
//   empty  every consumer warp of each CTA that shares the input
//
// A cluster is `split_k` x `multicast` CTAs. Those with one K range take neighbouring row tiles and each load
// half of the tokens for both. Those with one row tile add up their fp32 sums, in a fixed order, through
// distributed shared memory. A CTA that owns whole sums is persistent and stores them by TMA.
// Clusters of more than two cannot use every SM, so the tiles of a last, partial wave may instead be cut
// along K into parts (gemm/parts.cuh).
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/reduce.cuh"
#include "common/ring.cuh"
#include "common/tensor_map.cuh"
#include "gemm/kernels.h"
#include "gemm/parts.cuh"
#include "gemm/sizes.h"
#include "gemm/wgmma_loop.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tcgen::cuda {
namespace {

using namespace hopper;

constexpr int kHeadStartBytes = 28 * 1024;

struct Work {
  int first_row;
  Range tokens, k_tiles;
  int expert;
  int slot;  // in Params::parts, or negative for a whole tile
};

// A CTA's place in its cluster, and the work that it walks: whole tiles, then parts of the rest.
struct Walk {
  int pair_rank, k_part;
  int item, clusters;

  __device__ explicit Walk(const Params& p) {
    const unsigned rank = ptx::cluster_ctarank();
    pair_rank = rank & (p.multicast - 1);
    k_part = rank >> (p.multicast - 1);
    item = __clusterIdx().x;
    clusters = __clusterGridDimInClusters().x;
  }

  __device__ Work work(const Params& p, int tile_tokens) const {
    const int slot = item - p.parts.first_tile, part = slot < 0 ? 0 : unsigned(slot) / p.parts.tiles;
    const TileIndex index = p.order[item - part * p.parts.tiles];
    const auto [tokens, expert] = find_token_tile(p.problem, index.token, tile_tokens);
    const Range k_tiles =
        share(p.problem.weights.k_tiles, k_part + part, slot < 0 ? p.split_k : p.parts.count);
    return {(index.row * p.multicast + pair_rank) * p.rows, tokens, k_tiles, expert, slot};
  }

  // For a whole warp. A grouped problem's surplus tiles come last.
  __device__ bool next(const Params& p, int tile_tokens, Work& next_work) {
    __syncwarp();
    return (item += clusters) < p.items && (next_work = work(p, tile_tokens)).tokens.size() > 0;
  }
};

template <class C>
__device__ __forceinline__ void load_input(const Params& p, Walk walk, Work work, uint32_t smem, Ring ring) {
  ptx::prefetch_tensormap(&p.input);
  ptx::griddepcontrol_wait();
  // After an E4M3 GEMM most likely comes another rounding kernel, whose small CTAs would all crowd onto the
  // SMs that this grid leaves idle.
  if (!C::kFp8 || p.parts.tiles) ptx::griddepcontrol_launch_dependents();
  const int first = walk.pair_rank * C::kTokens / 2;
  do {
    if (!ptx::elect_sync()) continue;
#pragma unroll 1
    for (int k = work.k_tiles.begin * kTileK; k < work.k_tiles.end * kTileK;
         k += kTileK / C::kBatchesPerTile) {
      ring.wait_empty();
      const uint32_t full = ring.full_barrier(), stage = smem + ring.stage() * C::kStageBytes;
      ptx::mbarrier_arrive_expect_tx(full, p.box_bytes);
      if (p.multicast == 1) {
        ptx::tma_load_2d(stage, &p.input, k, work.tokens.begin, full);
      } else {
        ptx::tma_load_2d_multicast(stage + first * 128, &p.input, k, work.tokens.begin + first, full,
                                   3 << 2 * walk.k_part);
      }
      ring.advance();
    }
  } while (walk.next(p, C::kTokens, work));
}

template <class C>
__device__ __forceinline__ void load_weights(const Params& p, Walk walk, Work work, uint32_t smem,
                                             Ring ring) {
  const Weights& weights = p.problem.weights;
  const int buffer_bytes = weight_stage_bytes(C::kFormat, p.rows);
  // Loads that run ahead of the previous kernel's end delay it, so there are just enough to get started.
  int ahead = max(1, kHeadStartBytes / buffer_bytes);
  ptx::prefetch_tensormap(&p.weights);
  if (!p.problem.offsets && ptx::elect_sync()) {
    const int rows = min(p.rows, weights.groups() * kGroupRows - work.first_row);
    if (rows > 0) ptx::prefetch_l2(weights.rows + work.first_row, rows * sizeof(RowInfo));
#pragma unroll 1
    for (int row = 0; row < rows && !p.weights_ready; row += kGroupRows) {
      const uint8_t* tiles = group_tiles(weights, 0, (work.first_row + row) / kGroupRows, C::kTileBytes);
      ptx::prefetch_l2(tiles + int64_t(work.k_tiles.begin) * C::kTileBytes,
                       min(ahead, work.k_tiles.size()) * C::kTileBytes);
    }
  }
  if (!p.weights_ready) ahead = 0;
  int buffer = 0;
  do {
    if (!ptx::elect_sync()) continue;
    const int group = work.expert * weights.groups() + work.first_row / kGroupRows;
#pragma unroll 1
    for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile) {
      if (ahead-- == 0) ptx::griddepcontrol_wait();
      ring.wait_empty();
      ptx::mbarrier_arrive_expect_tx(ring.full_barrier(), buffer_bytes);
      ptx::tma_load_3d(smem + p.smem.weights + buffer * buffer_bytes, &p.weights, 0,
                       k_tile * (C::kTileBytes / 128), group, ring.full_barrier());
      ring.advance();
      if (++buffer == p.smem.weight_buffers) buffer = 0;
      if constexpr (C::kBatchesPerTile == 2) {
        ring.wait_empty();
        ptx::mbarrier_arrive(ring.full_barrier());
        ring.advance();
      }
    }
  } while (walk.next(p, C::kTokens, work));
}

// Stores a warpgroup's buffer of fewer than kStoreTokens tokens.
__device__ __forceinline__ void store_ragged(const Problem& problem, Range tokens, int first_row,
                                             uint32_t buffer) {
  const int unit = threadIdx.x % 8, row = first_row + 8 * unit;
#pragma unroll 1
  for (int token = threadIdx.x % 128 / 8; token < tokens.size() && row < problem.weights.n; token += 16) {
    auto* out = static_cast<uint16_t*>(problem.out) + int64_t(tokens.begin + token) * problem.weights.n + row;
    *reinterpret_cast<uint4*>(out) = ptx::ld_shared_v4(buffer + token * 128 + (unit ^ token % 8) * 16);
  }
}

// A warpgroup transposes its 64 rows through shared memory, a few tokens at a time, and TMA stores them.
template <class C, Dtype kDtype>
__device__ __forceinline__ void store_by_tma(const Params& p, const Work& work, const typename C::Sums& sums,
                                             RowTerms low, RowTerms high, const float* input_scales,
                                             uint32_t smem, int warp, int& turn) {
  constexpr int kBlocks = WgmmaSmem::kStoreTokens / 8;
  const int lane = threadIdx.x % 32, warpgroup = warp / 4;
  const uint32_t lane_offset =
      (lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
  const bool leader = threadIdx.x % 128 == 0;
#pragma unroll
  for (int first = 0; first < C::kTokens / 8; first += kBlocks) {
    uint32_t pairs[kBlocks][2];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float2 scale =
          C::kFp8 ? reinterpret_cast<const float2*>(input_scales)[4 * (first + i) + lane % 4] : float2{1, 1};
      const float (&block)[4] = sums[first + i];
      pairs[i][0] = narrow_pair(low.apply(block[0], scale.x), low.apply(block[1], scale.y), kDtype);
      pairs[i][1] = narrow_pair(high.apply(block[2], scale.x), high.apply(block[3], scale.y), kDtype);
    }
    const uint32_t buffer =
        smem + p.smem.stores + (warpgroup * WgmmaSmem::kStoreBuffers + turn) * WgmmaSmem::kStoreBytes;
    turn = (turn + 1) % WgmmaSmem::kStoreBuffers;
#pragma unroll
    for (int i = 0; i < kBlocks; i += 2) {
      ptx::stmatrix_x4_trans(buffer + i * 8 * 128 + lane_offset,
                             {pairs[i][0], pairs[i][1], pairs[i + 1][0], pairs[i + 1][1]});
    }
    ptx::fence_proxy_async();
    // One barrier says both that this buffer is written and that the next one has been read.
    if (leader) ptx::cp_async_bulk_wait_group_read<WgmmaSmem::kStoreBuffers - 2>();
    ptx::bar_sync(2 + warpgroup, 128);
    const int token = work.tokens.begin + 8 * first, row = work.first_row + 64 * warpgroup;
    if (p.problem.offsets && token + WgmmaSmem::kStoreTokens > work.tokens.end) {
      // TMA would write on into the next expert's rows.
      store_ragged(p.problem, {token, work.tokens.end}, row, buffer);
      if (leader) ptx::cp_async_bulk_commit_group();
      return;
    }
    if (leader) {
      p.problem.accumulate ? ptx::tma_reduce_add_2d(&p.output, row, token, buffer)
                           : ptx::tma_store_2d(&p.output, row, token, buffer);
      ptx::cp_async_bulk_commit_group();
    }
  }
}

template <class C>
__device__ __forceinline__ void consume(const Params& p, Walk walk, Work work, uint8_t* memory, Ring ring,
                                        int warp) {
  using Decoder = typename C::Decoder;
  const Problem& problem = p.problem;
  const uint32_t smem = ptx::shared_address(memory);
  const Dtype dtype = C::kFp8 ? problem.dtype : C::kDtype;
  const int way = __shfl_sync(~0u, divide_small(warp, p.rows / 16), 0), strip = warp - way * (p.rows / 16);
  const Team team{strip,       way,
                  p.ways,      walk.k_part,
                  p.split_k,   walk.pair_rank,
                  p.multicast, smem + p.smem.barriers + p.stages * Ring::kBytesPerStage + 8 * strip};
  Multiplier<C> multiplier(p, walk.k_part * p.multicast, smem, ring, strip, way);
  float* input_scales = reinterpret_cast<float*>(memory + p.smem.input_scales) + warp / 4 * C::kTokens;
  // With no bias, the inputs' arrival is proof enough that the previous kernel has ended.
  if (!p.weights_ready || problem.bias) ptx::griddepcontrol_wait();

  int turn = 0;
  do {
    const int first_row = work.first_row + 16 * strip;
    LaneRows rows(problem.weights, work.expert, first_row);
    rows.load_bias(problem, work.expert, first_row);
    const int k_tiles = __shfl_sync(~0u, divide_small(work.k_tiles.size() - way + p.ways - 1, p.ways), 0);
    typename C::Sums sums = {};
    ptx::pin(sums);
    multiplier.run(sums, rows.decoder<Decoder>(0), k_tiles);

    ptx::griddepcontrol_wait();
    // The last wgmmas are still running, which hides some of this.
    const RowTerms terms = rows.terms<Decoder>(dtype);
    if constexpr (C::kFp8) {
#pragma unroll
      for (int token = threadIdx.x % 128, i = 0; i < ceil_div(C::kTokens, 128); ++i, token += 128) {
        if (token < C::kTokens)
          input_scales[token] = p.input_scales[min(work.tokens.begin + token, problem.m - 1)];
      }
      ptx::bar_sync(2 + warp / 4, 128);
    }
    multiplier.drain(sums);

    if (work.slot >= 0) {
      float4* part = p.parts.at(work.slot, 0, strip);
#pragma unroll
      for (int block = 0; block < C::kTokens / 8; ++block, part += 32 * p.parts.strips)
        ptx::st_global_v4(part, sums[block]);
      continue;
    }
    if (!p.tma_store) {
      // The inbox overlays the ring, so this ends the CTA's work.
      const int threads = 2 * p.rows * p.ways;
      const bool clustered = p.split_k * p.multicast > 1;
      if (clustered) ptx::barrier_cluster_arrive_relaxed();
      const Output<1> output(problem, work.tokens, first_row, terms, dtype);
      constexpr int kUnit = WgmmaSmem::kStoreTokens / 8;
      Reducer<true, C::kTokens / 8 / kUnit, kUnit> reducer(team, ceil_div(work.tokens.size(), 8 * kUnit),
                                                           smem);
      clustered ? ptx::barrier_cluster_wait() : ptx::bar_sync(1, threads);
      return reducer.run(sums, threads, [&](int unit, const auto& totals) {
        output.write([&](auto store) {
#pragma unroll
          for (int i = 0; i < kUnit; ++i) {
            store(0, kUnit * unit + i, totals[i],
                  C::kFp8 ? fragment_scales(input_scales, kUnit * unit + i) : float2{1, 1});
          }
        });
      });
    }
    const RowTerms low = fragment_terms(terms, 0, 0), high = fragment_terms(terms, 0, 1);
    if (dtype == Dtype::kBf16) {
      store_by_tma<C, Dtype::kBf16>(p, work, sums, low, high, input_scales, smem, warp, turn);
    } else {
      store_by_tma<C, Dtype::kFp16>(p, work, sums, low, high, input_scales, smem, warp, turn);
    }
  } while (walk.next(p, C::kTokens, work));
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
  const Ring ring(barriers, p.stages);
  // A warp's lanes would set up barriers one after the other, so each warp takes a few.
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int stage = warp; stage < p.stages; stage += consumer_warps + 4)
      ring.init_stage(stage, 2, strips * p.multicast);
    if (warp < strips) ptx::mbarrier_init(barriers + p.stages * Ring::kBytesPerStage + 8 * warp, 1);
    ptx::fence_mbarrier_init();
  }
  if (p.multicast > 1) ptx::barrier_cluster_arrive_relaxed();
  const Walk walk(p);
  const Work work = walk.work(p, C::kTokens);
  if (p.multicast > 1) ptx::barrier_cluster_wait();
  if (work.tokens.size() == 0) return;
  __syncthreads();

  if (warp >= consumer_warps) {
    ptx::setmaxnreg_dec<C::kProducerRegisters>();
    if (warp == consumer_warps) load_input<C>(p, walk, work, ptx::shared_address(smem), ring);
    if (warp == consumer_warps + 1) load_weights<C>(p, walk, work, ptx::shared_address(smem), ring);
  } else {
    ptx::setmaxnreg_inc<C::kConsumerRegisters>();
    consume<C>(p, walk, work, smem, ring, warp);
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
                     count_token_tiles(problem.m, problem.experts, plan.tokens)},
           .smem = WgmmaSmem(weights.format, fp8, plan.rows, plan.tokens, plan.ways, plan.split_k,
                             plan.stages, persistent),
           .rows = plan.rows,
           .ways = plan.ways,
           .stages = plan.stages,
           .split_k = plan.split_k,
           .multicast = plan.multicast,
           .tma_store = persistent,
           .weights_ready = call.weights_ready || fp8};
  if (problem.offsets) p.order.band = 1;
  const int whole_tiles =
      plan.k_parts > 1 ? p.order.count() / call.card.sms * call.card.sms : p.order.count();
  p.parts = make_parts(call, whole_tiles, p.order.count() - whole_tiles);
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
  p.weights = tensor_map(weights.tiles,
                         {{128, 1, 128},
                          {weights.k_tiles * lines, 128, lines},
                          {int64_t(problem.experts) * weights.groups(),
                           int64_t(weights.k_tiles) * lines * 128, plan.rows / kGroupRows}},
                         CU_TENSOR_MAP_SWIZZLE_NONE);
  const int cluster = plan.split_k * plan.multicast;
  const bool sharing = !fp8 && plan.tokens == kWgmmaSharingTokens && plan.rows * plan.ways <= 128 &&
                       p.smem.total <= half_of_smem(call.card.smem_bytes);
  int clusters = p.items;
  if (p.tma_store) {
    p.output = tensor_map(problem.out,
                          {{weights.n, 2, 64}, {problem.m, int64_t(weights.n) * 2, WgmmaSmem::kStoreTokens}},
                          CU_TENSOR_MAP_SWIZZLE_128B, problem.dtype);
    clusters = std::min(clusters, call.card.cluster_sms[cluster - 1] / cluster * (sharing ? 2 : 1));
  }
  const Launch how{.grid = dim3(clusters * cluster),
                   .threads = 2 * plan.rows * plan.ways + 128,
                   .smem_bytes = p.smem.total,
                   .cluster = cluster,
                   .overlap = true,
                   .stream = call.stream};
  select_format(weights.format, [&](auto format) {
    if (fp8) {
      select<64, 96, 128, 160, 192, 224, 256>(plan.tokens, [&](auto tokens) {
        launch_wgmma<Config<Operand::kE4m3, format(), tokens()>>(call, how, p);
      });
      return;
    }
    select_dtype(problem.dtype, [&](auto dtype) {
      constexpr Operand kOperand = dtype() == Dtype::kBf16 ? Operand::kBf16 : Operand::kFp16;
      if (sharing) {
        return launch_wgmma<Config<kOperand, format(), kWgmmaSharingTokens, 2>>(call, how, p);
      }
      select<64, 96, 128, 160, 192, 224, 256>(plan.tokens, [&](auto tokens) {
        launch_wgmma<Config<kOperand, format(), tokens()>>(call, how, p);
      });
    });
  });
}

}  // namespace tcgen::cuda
