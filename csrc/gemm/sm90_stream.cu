// Hopper's GEMM for up to 32 tokens. Its aim is that memory never idles, not even between two layers.
//
// A CTA takes half of an SM, so the next layer's CTA moves in beside it. The one that streams releases the
// next kernel as it nears its last weights, and the next fills its ring while this one finishes. Requests
// are paced: only a little more is in flight than memory latency needs, because the loads on the critical
// path (the input, the output, the end of the kernel) queue behind all of it. Above 16 tokens, multiplying
// can take longer than reading, and a plan may give that overlap up for the warps and the ring of a whole SM.
//
// Roles: the last two warps load weights and inputs, and the others multiply with mma.sync, which needs fewer
// instructions per weight than wgmma. A stage is `stage_tiles` k tiles. Each of the CTA's 32-row groups has a
// team of `ways` warps that take turns at the k tiles, and the CTAs of a cluster split K further.
//   weights full   the weight loader's expect_tx and bytes
//   inputs full    the input loader's expect_tx and bytes
//   empty          the threads that read the stage
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/reduce.cuh"
#include "common/ring.cuh"
#include "common/tensor_map.cuh"
#include "gemm/kernels.h"
#include "gemm/sizes.h"
#include "ptx/tma.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kLoaderWarps = 2;
// Of weights, per CTA, while the ring first fills. Measured on an H100: less starves memory, and more delays
// the previous kernel.
constexpr int kBytesInFlight = 30 * 1024;
// The next kernel is released with this share of the stages yet to be requested. Later than that, some CTAs
// have ended by the time it is placed, and their SMs get two of its CTAs while others get none.
constexpr int kLeadDivisor = 8;

struct Params {
  CUtensorMap input;
  Problem problem;
  StreamSmem smem;
  int groups, ways;
  Divisor split_k;
  int stages;
  int stage_tiles, box_tokens;
  int in_flight;  // stages of weights
  bool weights_ready;
};

struct Work {
  Range tokens, k_tiles;
  int expert, first_group;
};

// The barriers of the inputs follow those of the ring, whose full barriers count the weights.
__device__ __forceinline__ uint32_t inputs_full(const Params& p, const Ring& ring) {
  return ring.full_barrier() + p.stages * Ring::kBytesPerStage;
}

template <int kTileBytes>
__device__ __forceinline__ void load_weights(const Params& p, const Problem& problem, const Work& work,
                                             uint32_t smem, Ring ring) {
  const Weights& weights = problem.weights;
  const int first_row = work.first_group * kGroupRows,
            groups = min(p.groups, weights.groups() - work.first_group);
  const uint8_t* tile =
      group_tiles(weights, work.expert, stored_row(problem, first_row) / kGroupRows, kTileBytes) +
      int64_t(work.k_tiles.begin) * kTileBytes;
  // From an even group of the CTA to the next, and from an odd one.
  const int64_t group_bytes = int64_t(weights.k_tiles) * kTileBytes;
  const int64_t to_odd = problem.gate ? weights.groups() / 2 * group_bytes : group_bytes,
                to_even = problem.gate ? group_bytes - to_odd : group_bytes;
  const int span = p.stage_tiles * kTileBytes;
  int remaining = work.k_tiles.size() * kTileBytes;
  if (!p.weights_ready) {
    const uint8_t* source = tile;
#pragma unroll 1
    for (int group = 0; group < groups; source += group++ % 2 ? to_even : to_odd)
      ptx::prefetch_l2(source, min(p.in_flight * span, remaining));
    ptx::griddepcontrol_wait();
  }
  Ring landing = ring;
#pragma unroll 1
  for (int i = 0; remaining > 0; ++i, tile += span, ring.advance()) {
    const int bytes = min(span, remaining);
    remaining -= span;
    if (i >= p.in_flight && i < p.stages) landing.wait_full(), landing.advance();
    if (i >= p.stages) ring.wait_empty();
    ptx::mbarrier_arrive_expect_tx(ring.full_barrier(), groups * bytes);
    uint32_t destination = smem + p.smem.weights + ring.stage() * p.smem.stage;
    const uint8_t* source = tile;
#pragma unroll 1
    for (int group = 0; group < groups; destination += span, source += group++ % 2 ? to_even : to_odd) {
      ptx::cp_async_bulk(destination, source, bytes, ring.full_barrier());
    }
  }
}

__device__ __forceinline__ void load_inputs(const Params& p, const Work& work, uint32_t smem, Ring ring) {
  const int release = work.k_tiles.end - work.k_tiles.size() / kLeadDivisor - 2 * p.stage_tiles;
  ptx::prefetch_tensormap(&p.input);
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int i = 0, k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end;
       ++i, k_tile += p.stage_tiles, ring.advance()) {
    if (i >= p.stages) ring.wait_empty();
    ptx::mbarrier_arrive_expect_tx(inputs_full(p, ring), p.stage_tiles * p.box_tokens * kTileK * 2);
    ptx::tma_load_3d(smem + ring.stage() * p.smem.stage, &p.input, 0, work.tokens.begin, 2 * k_tile,
                     inputs_full(p, ring));
    if (k_tile >= release) ptx::griddepcontrol_launch_dependents();
  }
}

template <Dtype kDtype, Format kFormat, int kTokenBlocks>
__device__ __forceinline__ void multiply(const Params& p, const Problem& problem, const Work& work,
                                         uint32_t smem, Ring ring, const Team& team) {
  using Decoder = Decoder16<kDtype, kFormat>;
  constexpr int kTileBytes = tile_bytes(kFormat);
  const int row = threadIdx.x % 32 / 4, chunk = threadIdx.x % 4;
  const int first_row = (work.first_group + team.index) * kGroupRows;
  // With no bias, the inputs' arrival is proof enough that the previous kernel has ended.
  if (!p.weights_ready || problem.bias) ptx::griddepcontrol_wait();
  LaneRows rows(problem, work.expert, first_row);
  rows.load_bias(problem, work.expert, first_row);
  const Decoder decoders[2] = {rows.decoder<Decoder>(0), rows.decoder<Decoder>(1)};
  Reducer<true, kTokenBlocks, 2> reducer(team, ceil_div(work.tokens.size(), 8), smem);

  // Two lanes of each four take the second half of their chunk first, which frees all reads of bank
  // conflicts. Which two depends on where the swizzle puts a token's second line.
  const int swapped = (chunk ^ (p.box_tokens % 8 ? 0 : chunk >> 1)) & 1;
  const int turn = divide_small(team.way, p.stage_tiles), turns = divide_small(p.ways, p.stage_tiles),
            tile = team.way - turn * p.stage_tiles;
  // Inputs lie as [64 k][token] in swizzled lines of 128 bytes.
  const int line = (2 * tile + chunk / 2) * p.box_tokens + min(row, p.box_tokens - 1);
  const auto [group, first] = first_strip(problem, team.index);
  const uint32_t tiles = smem + p.smem.weights + (group * p.stage_tiles + tile) * kTileBytes;
  const StripSteps strip_steps(problem, p.stage_tiles * kTileBytes);
  uint32_t inputs = smem + line * 128 + ((chunk % 2 * 4 + 2 * swapped) ^ line % 8) * 16;
  uint32_t codes = tiles + chunk_offset(first + row, chunk) + 8 * swapped,
           scales = tiles + chunk_scale_offset(kFormat, first + row, chunk);
  uint32_t selector = scale_selector(chunk_scale_byte(kFormat, chunk, swapped));
  ptx::pin(inputs), ptx::pin(codes), ptx::pin(scales), ptx::pin(selector);
  const RowTerms terms = rows.terms<Decoder>(kDtype);

  float sums[2 * kTokenBlocks][4] = {};
  ring.advance(turn);
#pragma unroll 1
  for (int left = work.k_tiles.size() - team.way; left > 0; left -= p.ways, ring.advance(turns)) {
    const uint32_t stage = ring.stage() * p.smem.stage;
    ring.wait_full();
    const uint2 words[] = {ptx::ld_shared_v2(scales + stage),
                           ptx::ld_shared_v2(scales + stage + strip_steps.scales)};
    ptx::mbarrier_wait(inputs_full(p, ring), ring.lap());
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint2 held[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        held[j] =
            ptx::ld_shared_v2((codes + stage ^ 8 * step) + j / 2 * strip_steps.codes + j % 2 * 8 * kRowBytes);
      const uint32_t which = kFormat == Format::kNvfp4 ? selector ^ step * 0x1111 : selector;
      uint4 fragments[2][4];
      Decoder::block(held[0], held[1], decoders[0].scales(words[0], which), fragments[0]);
      Decoder::block(held[2], held[3], decoders[1].scales(words[1], which), fragments[1]);
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block) {
        const uint32_t address = inputs + stage ^ 32 * step;
        const uint4 first = ptx::ld_shared_v4(address + block * 8 * 128),
                    second = ptx::ld_shared_v4((address ^ 16) + block * 8 * 128);
        mma_block<kDtype>(sums[2 * block], fragments[0], first, second);
        mma_block<kDtype>(sums[2 * block + 1], fragments[1], first, second);
      }
    }
    ptx::mbarrier_arrive(ring.empty_barrier());
  }

  ptx::griddepcontrol_wait();
  // The inbox overlays the ring.
  const int threads = 32 * p.groups * p.ways;
  if (p.split_k > 1) ptx::barrier_cluster_arrive_relaxed();
  const Output<2> output(problem, work.tokens, first_row, terms, kDtype);
  p.split_k > 1 ? ptx::barrier_cluster_wait() : ptx::bar_sync(1, threads);
  reducer.run(sums, threads, [&](int block, const auto& totals) {
    output.write([&](auto store) { store(block, totals); });
  });
}

template <Dtype kDtype, Format kFormat, int kTokens, bool kGated>
__global__ void __maxnreg__(65536 / 64 / (stream_sharing_warps(kTokens) + kLoaderWarps) / 8 * 8)
    stream_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const Problem problem = specialized<kGated>(p.problem);
  const uint32_t smem = ptx::shared_address(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), workers = p.groups * p.ways;
  const Ring ring(smem + p.smem.barriers, p.stages);
  // A second ring lends its barriers: the full ones to the inputs and the empty ones to the teams.
  const uint32_t spare = smem + p.smem.barriers + p.stages * Ring::kBytesPerStage;
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int stage = warp; stage < p.stages; stage += workers + kLoaderWarps) {
      ring.init_stage(stage, 1, 32 * p.groups * p.stage_tiles);
      ptx::mbarrier_init(spare + stage * Ring::kBytesPerStage, 1);
    }
    if (warp < p.groups) ptx::mbarrier_init(spare + warp * Ring::kBytesPerStage + 8, 1);
    ptx::fence_mbarrier_init();
  }

  const int rank = ptx::cluster_ctarank();
  const auto [tokens, expert] = find_token_tile(problem, blockIdx.y, kTokens);
  if (tokens.size() == 0) return;
  const Work work{tokens, share(problem.weights.k_tiles, rank, p.split_k), expert,
                  int(__clusterIdx().x) * p.groups};
  __syncthreads();

  if (warp < workers) {
    const int way = divide_small(warp, p.groups), index = warp - way * p.groups;
    const Team team{index, way, p.ways, rank, p.split_k, 0, 1, spare + index * Ring::kBytesPerStage + 8};
    multiply<kDtype, kFormat, kTokens / 8>(p, problem, work, smem, ring, team);
  } else if (ptx::elect_sync()) {
    warp == workers ? load_weights<tile_bytes(kFormat)>(p, problem, work, smem, ring)
                    : load_inputs(p, work, smem, ring);
  }
}

}  // namespace

void run_stream(const Call& call) {
  const Plan& plan = call.plan;
  const Problem& problem = call.problem;
  const Format format = problem.weights.format;
  const int groups = plan.rows / kGroupRows, box_tokens = stream_box_tokens(problem.m, plan.tokens),
            stage_tiles = stream_stage_tiles(plan.rows, plan.ways);
  const Params p{
      .input = tensor_map(problem.x,
                          {{64, 2, 64},
                           {problem.m, problem.x_stride * 2, box_tokens},
                           {problem.k / 64, 128, 2 * stage_tiles}},
                          CU_TENSOR_MAP_SWIZZLE_128B),
      .problem = problem,
      .smem = StreamSmem(format, plan.rows, box_tokens, plan.ways, plan.split_k, plan.stages),
      .groups = groups,
      .ways = plan.ways,
      .split_k = plan.split_k,
      .stages = plan.stages,
      .stage_tiles = stage_tiles,
      .box_tokens = box_tokens,
      .in_flight = std::max(kBytesInFlight / (stage_tiles * weight_stage_bytes(format, plan.rows)), 2),
      .weights_ready = call.weights_ready};
  const dim3 grid(ceil_div(problem.weights.n, plan.rows) * plan.split_k,
                  count_token_tiles(problem.m, problem.experts, plan.tokens));
  // A crowd upsets the even placing of CTAs, and an SM that gets two of them takes nearly twice as
  // long. Asking for just over half of its shared memory rules that out.
  const bool one_per_sm = call.follows_crowd && grid.x * grid.y <= call.card.cluster_sms[plan.split_k - 1];
  const Launch how{
      .grid = grid,
      .threads = 32 * (groups * plan.ways + kLoaderWarps),
      .smem_bytes = std::max(p.smem.total, one_per_sm ? half_of_smem(call.card.smem_bytes) + 128 : 0),
      .cluster = plan.split_k,
      .overlap = true,
      .stream = call.stream};
  select_dtype(problem.dtype, [&](auto dtype) {
    select_format(format, [&](auto format) {
      select<8, 16, 24, 32>(plan.tokens, [&](auto tokens) {
        select<false, true>(bool(problem.gate), [&](auto gated) {
          launch<stream_kernel<dtype(), format(), tokens(), gated()>>(how, p);
        });
      });
    });
  });
}

}  // namespace tcgen::cuda
