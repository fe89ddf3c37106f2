// FP4 x FP4 on tcgen05, for sm_100, sm_103 and sm_110. Persistent; one CTA, or a pair that shares the input.
//
// The weights are the MMA's A (128 rows per CTA, one per TMEM lane) and the tokens its B, whose N is a
// run-time value: one kernel serves tiles of 32 to 256 tokens. TMA delivers weight row 32 w + 8 u + g to lane
// 32 u + 8 w + g, which is where the stored scale slices put its scales; the epilogue undoes that.
//
//   warps 0-3  epilogue  TMEM -> scales and bias -> transposed through shared memory -> output
//   warp 4     loader    four TMA loads for each stage of 256 k
//   warp 5     issuer    scales to TMEM, then four MMAs for each stage; in a pair, the even CTA's alone
//
//   barrier      lives in      completed by                            awaited by
//   stage full   the even CTA  its loader, and the bytes of both CTAs  issuer
//   stage empty  each CTA      the commit after the stage's MMAs       loader
//   sums ready   each CTA      the commit after the job's last MMA     epilogue
//   sums taken   the even CTA  every epilogue warp of both CTAs        issuer
#include <algorithm>

#include "common/ring.cuh"
#include "common/tensor_map.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tma.cuh"
#include "quantize/fp4_input.cuh"

namespace tcgen::sm100 {

constexpr int kEpilogueThreads = 128;
constexpr int kLoaderWarp = 4;
constexpr int kIssuerWarp = 5;
constexpr int kThreads = 192;
constexpr int kEpilogueBarrier = 1;
constexpr int kMmaK = 64;
constexpr int kGateRun = kCtaRows / 2;  // a CTA's first rows are the gates of its last

struct Maps {
  CUtensorMap weight_codes, weight_scales, input_codes, input_scales;
};

// Shared memory: the stages, the epilogue's staging rows, the barriers, the TMEM address.
struct Shared {
  Stage stage;
  uint32_t base, staging;

  __device__ Shared(const Fp4Problem& p, uint32_t base)
      : stage(p.tiling), base(base), staging(base + p.stages * stage.bytes) {}

  __device__ uint32_t stage_of(const Ring& ring) const { return base + ring.stage() * stage.bytes; }
  __device__ uint32_t sums_ready(int job) const { return staging + kStagingBytes + job % 2 * 8; }
  __device__ uint32_t sums_taken(int job) const { return sums_ready(job) + 16; }
  __device__ uint32_t tmem_slot() const { return sums_ready(0) + 32; }
  __device__ uint32_t ring() const { return sums_ready(0) + 48; }
};
static_assert(48 + kMaxStages * Ring::kBytesPerStage <= kBarrierBytes);

// The two barriers of a kind take turns, so each completes a phase every second job.
__device__ __forceinline__ uint32_t parity_of(unsigned job) { return job / 2 % 2; }

template <int kCtas>
__device__ __forceinline__ uint32_t in_even_cta(uint32_t address) {
  return kCtas == 1 ? address : ptx::mapa(address, 0);
}

template <int kCtas>
__device__ __forceinline__ void sync_all() {
  ptx::tcgen05_fence_before_thread_sync();
  if constexpr (kCtas == 1) {
    __syncthreads();
  } else {
    ptx::barrier_cluster_arrive();
    ptx::barrier_cluster_wait();
  }
  ptx::tcgen05_fence_after_thread_sync();
}

template <int kCtas>
__device__ __forceinline__ void load(const Fp4Problem& p, const Maps& maps, const Shared& shared, int rank) {
  const Stage& stage = shared.stage;
  const uint64_t of_weights = ptx::createpolicy(p.tiling.order.token_tiles == 1),
                 of_input = ptx::createpolicy(false);
  Ring ring(shared.ring(), p.stages);
  for_each_job<kCtas, kStageKTiles>(p, [&](const Fp4Job& job) {
    const int group = job.expert * p.weights.groups() +
                      stored_row<kGateRun>(p, job.first_row + rank * kCtaRows) / kGroupRows;
    const int token = job.tokens.begin + rank * (p.tiling.tokens / kCtas);
#pragma unroll 1
    for (int step = job.k_steps.begin; step < job.k_steps.end; ++step, ring.advance()) {
      ring.wait_empty();
      if (ptx::elect_sync()) {
        const uint32_t to = shared.stage_of(ring), full = in_even_cta<kCtas>(ring.full_barrier());
        const int k_tile = step * kStageKTiles;
        if (rank == 0) ptx::mbarrier_arrive_expect_tx(ring.full_barrier(), kCtas * stage.bytes);
        ptx::tma_load_5d<kCtas>(to, &maps.weight_codes, {0, group, 0, 0, k_tile}, full, of_weights);
        ptx::tma_load_5d<kCtas>(to + stage.weight_scales, &maps.weight_scales, {0, group, 0, 0, k_tile}, full,
                                of_weights);
        ptx::tma_load_4d<kCtas>(to + stage.input_codes, &maps.input_codes, {k_tile * kRowBytes, token, 0, 0},
                                full, of_input);
        // Both CTAs of a pair need the scales of all tokens, so each fetches one k tile's for both.
        const int4 scales{0, 0, k_tile + rank, job.token_tile};
        const uint32_t scales_to = to + stage.input_scales + rank * p.tiling.tile_scale_bytes();
        if constexpr (kCtas == 1) {
          ptx::tma_load_4d<1>(scales_to, &maps.input_scales, scales, full, of_input);
        } else {
          ptx::tma_load_4d_to_pair(scales_to, &maps.input_scales, scales, full);
        }
      }
      __syncwarp();
    }
  });
}

// The tensor core runs copies and MMAs in the order of issue, so every stage can use the same scale columns.
template <Format kFormat, int kCtas>
__device__ __forceinline__ void issue_stage(const Fp4Tiling& tiling, const Stage& stage, uint32_t address,
                                            uint32_t tmem, uint32_t sums, bool accumulate) {
  constexpr int kSlices = kStageKTiles * slices_per_tile(kFormat), kMmas = kStageKTiles * kTileK / kMmaK;
  const uint32_t weight_scales = tmem + kWeightScaleColumn, input_scales = tmem + kInputScaleColumn;
  const uint64_t atoms = ptx::matrix_descriptor(address, 16);
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    const int of_weights = stage.weight_scales + slice * kAtomBytes;
    const int of_input = stage.input_scales + slice * tiling.atoms() * kAtomBytes;
    ptx::tcgen05_cp_atom<kCtas>(weight_scales + 4 * slice, ptx::advanced(atoms, of_weights));
    ptx::tcgen05_cp_atom<kCtas>(input_scales + 8 * slice, ptx::advanced(atoms, of_input));
    if (tiling.atoms() == 2)
      ptx::tcgen05_cp_atom<kCtas>(input_scales + 8 * slice + 4, ptx::advanced(atoms, of_input + kAtomBytes));
  }
  const uint64_t weights = ptx::matrix_descriptor(address, kRowBytes);
  const uint64_t input = ptx::matrix_descriptor(address + stage.input_codes, kStageKTiles * kRowBytes);
#pragma unroll
  for (int mma = 0; mma < kMmas; ++mma) {
    const int k = mma * kMmaK, block = k / block_elems(kFormat), slice = block / 4, scale_id = block % 4;
    ptx::tcgen05_mma<kFormat, kCtas>(
        sums, ptx::advanced(weights, k / kTileK * kCtaRows * kRowBytes + k % kTileK / 2),
        ptx::advanced(input, k / 2),
        ptx::instruction_descriptor(kFormat, kCtas * kCtaRows, tiling.tokens, scale_id),
        weight_scales + 4 * slice, input_scales + 8 * slice, accumulate || mma > 0);
  }
}

template <Format kFormat, int kCtas>
__device__ __forceinline__ void issue(const Fp4Problem& p, const Shared& shared, uint32_t tmem) {
  Ring ring(shared.ring(), p.stages);
  // The latest job whose sums lie where this one's go.
  const int lag = accumulators_overlap(p.tiling.tokens) ? 1 : 2;
  int count = 0;
  for_each_job<kCtas, kStageKTiles>(p, [&](const Fp4Job& job) {
    if (count >= lag) ptx::mbarrier_wait(shared.sums_taken(count - lag), parity_of(count - lag));
    const uint32_t sums = tmem + accumulator_column(count % 2, p.tiling.tokens);
#pragma unroll 1
    for (int step = job.k_steps.begin; step < job.k_steps.end; ++step, ring.advance()) {
      ring.wait_full();
      ptx::tcgen05_fence_after_thread_sync();
      if (ptx::elect_sync()) {
        issue_stage<kFormat, kCtas>(p.tiling, shared.stage, shared.stage_of(ring), tmem, sums,
                                    step > job.k_steps.begin);
        ptx::tcgen05_commit<kCtas>(ring.empty_barrier());
        if (step + 1 == job.k_steps.end) ptx::tcgen05_commit<kCtas>(shared.sums_ready(count));
      }
      __syncwarp();
    }
    ++count;
  });
}

// A thread's share of 128 rows x 32 tokens. With u its warp, g = lane / 4 and q = lane % 4, sums[h][j] holds
// tokens 8 j + 2 q and the next, of weight rows 64 h + 8 u + g (x, y) and 32 further on (z, w).
struct Piece {
  float4 sums[2][4];
  float2 token_scales[4];
};
constexpr int kPieces = kDrainTokens / kTokenStep;

// Writes the tokens of a job from `first_token` on, up to kDrainTokens of them, in rows of 256 bytes.
__device__ __forceinline__ void write_out(const Fp4Problem& p, const Fp4Job& job, uint32_t staging,
                                          int first_row, int first_token, const RowTerms (&terms)[4],
                                          const Piece (&pieces)[kPieces]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, count = job.tokens.size() - first_token;
  const auto staged = [&](int token, int chunk) {
    return staging + token * kCtaRows * 2 + (chunk ^ token % 8) * 16;
  };
  ptx::bar_sync(kEpilogueBarrier, kEpilogueThreads);
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (i * kTokenStep >= count) break;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 scales = pieces[i].token_scales[j];
      const auto pack = [&](int w, float even, float odd) {
        return narrow_pair(terms[w].apply(even, scales.x), terms[w].apply(odd, scales.y), p.dtype);
      };
      const float4 low = pieces[i].sums[0][j], high = pieces[i].sums[1][j];
      ptx::stmatrix_x4_trans(
          staged(i * kTokenStep + 8 * j + lane % 8, lane / 8 * 4 + warp),
          {pack(0, low.x, low.y), pack(1, low.z, low.w), pack(2, high.x, high.y), pack(3, high.z, high.w)});
    }
  }
  ptx::bar_sync(kEpilogueBarrier, kEpilogueThreads);
  if (p.gate) {
    const int chunk = threadIdx.x % 8;
#pragma unroll 2
    for (int token = threadIdx.x / 8; token < min(count, kDrainTokens); token += kEpilogueThreads / 8) {
      const uint4 outputs = gated(p.gate, ptx::ld_shared_v4(staged(token, chunk)),
                                  ptx::ld_shared_v4(staged(token, chunk + 8)), p.dtype);
      store_outputs<true>(p, job.tokens.begin + first_token + token, first_row / 2 + 8 * chunk, outputs);
    }
    return;
  }
  const int chunk = threadIdx.x % 16;
#pragma unroll 2
  for (int token = threadIdx.x / 16; token < min(count, kDrainTokens); token += kEpilogueThreads / 16) {
    const uint4 outputs = ptx::ld_shared_v4(staged(token, chunk));
    store_outputs(p, job.tokens.begin + first_token + token, first_row + 8 * chunk, outputs);
  }
}

template <int kCtas>
__device__ __forceinline__ void drain(const Fp4Problem& p, const Shared& shared, uint32_t tmem, int rank) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tokens = p.tiling.tokens;
  const bool split = kCtas == 1 && p.tiling.split_k > 1;
  int count = 0;
  for_each_job<kCtas, kStageKTiles>(p, [&](const Fp4Job& job) {
    const int first_row = job.first_row + rank * kCtaRows;
    RowTerms terms[4];
#pragma unroll
    for (int w = 0; w < 4; ++w)
      terms[w] = PendingRow(p, job.expert, stored_row<kGateRun>(p, first_row + 32 * w + 8 * warp + lane / 4))
                     .terms<ScaledInHardware>(p.dtype);

    Piece pieces[kPieces] = {};
    // Calls use(sums, their first token) for the halves of each piece that holds any of the job's tokens.
    const auto for_each_half = [&](int first_token, auto use) {
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        const int token = first_token + i / 2 * kTokenStep;
        if (token < job.tokens.size()) use(pieces[i / 2].sums[i % 2], token, i % 2);
      }
    };
    const auto load_token_scales = [&](int first_token) {
      const float* scales = p.token_scales + int64_t(job.token_tile) * tokens + first_token + lane % 4 * 2;
#pragma unroll
      for (int j = 0; j < 4 * kPieces; ++j) {
        if (first_token + 8 * j < tokens)
          pieces[j / 4].token_scales[j % 4] = *reinterpret_cast<const float2*>(scales + 8 * j);
      }
    };

    // Overlapping accumulators share the last columns of the first, which are the first of the second.
    // Taking those before the rest lets the next job start.
    const int rounds = ceil_div(job.tokens.size(), kDrainTokens);
    const int last_needed = accumulators_overlap(tokens) ? 0 : rounds - 1;
    const uint32_t sums = tmem + (32 * warp << 16) + accumulator_column(count % 2, tokens);
    const PartialSums<kEpilogueThreads> partials(p, job);
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      const int first_token = (count % 2 ? round : rounds - 1 - round) * kDrainTokens;
      if (!split) load_token_scales(first_token);
      if (round == 0) {
        ptx::mbarrier_wait(shared.sums_ready(count), parity_of(count));
        ptx::tcgen05_fence_after_thread_sync();
      }
      for_each_half(first_token, [&](float4(&v)[4], int token, int half) {
        ptx::tcgen05_ld_16x256b_x4(v, sums + (16 * half << 16) + token);
      });
      ptx::tcgen05_wait_ld();
      if (round == last_needed) {
        ptx::tcgen05_fence_before_thread_sync();
        if (lane == 0) ptx::mbarrier_arrive_cluster(in_even_cta<kCtas>(shared.sums_taken(count)));
        __syncwarp();
      }
      if (split) {
        for_each_half(first_token,
                      [&](float4(&v)[4], int token, int half) { partials.save(token / 4 + 4 * half, v); });
      } else {
        write_out(p, job, shared.staging, first_row, first_token, terms, pieces);
      }
    }
    ++count;

    const bool adds_up = split && partials.is_last(kEpilogueBarrier);
    for (int first_token = 0; adds_up && first_token < job.tokens.size(); first_token += kDrainTokens) {
      load_token_scales(first_token);
      for_each_half(first_token,
                    [&](float4(&v)[4], int token, int half) { partials.add_up(token / 4 + 4 * half, v); });
      write_out(p, job, shared.staging, first_row, first_token, terms, pieces);
    }
  });
}

template <Format kFormat, int kCtas>
__global__ void __launch_bounds__(kThreads, 1)
    gemm(const __grid_constant__ Fp4Problem p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const Shared shared(p, ptx::shared_address(memory));
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int rank = kCtas == 1 ? 0 : ptx::cluster_ctarank();

  if (warp == 0) {
    if (lane < p.stages) Ring(shared.ring(), p.stages).init_stage(lane, 1, 1);
    if (lane < 2) {
      ptx::mbarrier_init(shared.sums_ready(lane), 1);
      ptx::mbarrier_init(shared.sums_taken(lane), kCtas * kEpilogueThreads / 32);
    }
    ptx::fence_mbarrier_init();
  } else if (warp == kLoaderWarp) {
    if (lane < 4) ptx::prefetch_tensormap(&maps.weight_codes + lane);
    prefetch_weights<kCtas, kStageKTiles>(p);
  }
  if (kCtas == 2) sync_all<kCtas>();  // a pair may allocate only once both CTAs are running
  if (warp == kIssuerWarp) ptx::tcgen05_alloc<kCtas>(shared.tmem_slot(), kTmemColumns);
  sync_all<kCtas>();
  const uint32_t tmem = ptx::ld_shared(shared.tmem_slot());

  // Not before the allocation: a later kernel that took this SM's TMEM first would wait for this one for
  // ever.
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (warp == kLoaderWarp) {
    load<kCtas>(p, maps, shared, rank);
  } else if (warp == kIssuerWarp) {
    if (rank == 0) issue<kFormat, kCtas>(p, shared, tmem);
  } else {
    drain<kCtas>(p, shared, tmem, rank);
  }
  sync_all<kCtas>();
  if (warp == kIssuerWarp) ptx::tcgen05_dealloc<kCtas>(tmem, kTmemColumns);
}

// All four count in 32-bit words but the input's codes. What lies past the last group, token or k tile reads
// as zero.
static Maps make_maps(const Fp4Problem& p, int ctas) {
  using cuda::Axis;
  const Fp4Tiling& tiling = p.tiling;
  const int tile = tile_bytes(tiling.format), slices = slices_per_tile(tiling.format);
  const int64_t group_bytes = int64_t(tiling.k_tiles) * tile;
  const int parts = p.gate ? 2 : 1, to_up = p.gate ? p.weights.groups() / 2 : 0;
  const Axis groups{int64_t(p.experts) * p.weights.groups() - to_up, group_bytes,
                    kCtaRows / kGroupRows / parts};
  const Axis gate_and_up{parts, std::max(to_up, 1) * group_bytes, parts};
  const Axis k_tiles{tiling.k_tiles, tile, kStageKTiles};
  const Axis unused{1, tiling.code_row_bytes(), 1};
  const auto words = [](int bytes) { return Axis{bytes / 4, 4, bytes / 4}; };
  const auto all = [](int count, int stride_bytes) { return Axis{count, stride_bytes, count}; };
  constexpr int kRunBytes = 8 * kRowBytes;
  constexpr auto kAsStored = CU_TENSOR_MAP_SWIZZLE_NONE;
  return {cuda::tensor_map(p.weights.tiles,
                           {words(kRunBytes), groups, gate_and_up, all(kGroupRows / 8, kRunBytes), k_tiles},
                           kAsStored),
          cuda::tensor_map(p.weights.tiles + kCodeBytes,
                           {words(kSliceBytes), groups, gate_and_up, all(slices, kSliceBytes), k_tiles},
                           kAsStored),
          cuda::tensor_map(p.codes,
                           {{tiling.code_row_bytes(), 1, kStageKTiles * kRowBytes},
                            {p.m, tiling.code_row_bytes(), tiling.tokens / ctas},
                            unused,
                            unused},
                           CU_TENSOR_MAP_SWIZZLE_128B),
          cuda::tensor_map(p.scales,
                           {words(kAtomBytes),
                            all(slices * tiling.atoms(), kAtomBytes),
                            {tiling.k_tiles, tiling.tile_scale_bytes(), kStageKTiles / ctas},
                            {tiling.order.token_tiles, tiling.scale_band_bytes(), 1}},
                           kAsStored)};
}

}  // namespace tcgen::sm100

void tcgen::cuda::run_tcgen05(const Call& call) {
  using namespace sm100;
  const int ctas = call.plan.multicast;
  const Fp4Problem p = fp4_problem(call);
  const Maps maps = make_maps(p, ctas);
  const Launch how{.grid = dim3(ctas * std::min(p.tiling.jobs(), call.card.cluster_sms[ctas - 1] / ctas)),
                   .threads = kThreads,
                   .smem_bytes = p.stages * Stage(p.tiling).bytes + kFixedSmemBytes,
                   .cluster = ctas,
                   .overlap = true,
                   .stream = call.stream};
  fp4_input::launch<100>(p, call.stream);
  select_format(p.weights.format, [&](auto format) {
    select<1, 2>(ctas, [&](auto group) { launch<gemm<format.value, group.value>>(how, p, maps); });
  });
}
