// FP4 x FP4 on block-scaled mma.sync, for sm_120 and sm_121. Persistent.
//
// The tokens are the MMA's A and the weights its B. Both reach shared memory as 64-byte swizzled rows, from
// which ldmatrix makes fragments; a register of scales serves two fragments of tokens or four of weights.
//
//   warps 0-7  multiply, then scale and store straight from registers while the next job's stages fill
//   warp 8     loads each stage of 128 k; its warpgroup gives its registers to the others
//
//   stage full   completed by the loader and the bytes of its copies
//   stage empty  completed by the eight multiplying warps
#include <algorithm>

#include "common/ring.cuh"
#include "common/tensor_map.cuh"
#include "ptx/tma.cuh"
#include "quantize/fp4_input.cuh"

namespace tcgen::sm120 {

constexpr int kMathWarps = 8;
constexpr int kMathThreads = 32 * kMathWarps;
constexpr int kThreads = kMathThreads + 128;
constexpr int kMathRegisters = 232;
constexpr int kLoaderRegisters = 40;
constexpr int kMathBarrier = 1;
static_assert(kMathThreads * kMathRegisters + 128 * kLoaderRegisters <= 65536 / kThreads / 8 * 8 * kThreads);
static_assert(kMaxStages * Ring::kBytesPerStage <= kBarrierBytes);

template <Format kFormatValue, int kShape>
struct Config {
  static constexpr Format kFormat = kFormatValue;
  static constexpr int kRows = kTileShapes[kShape].rows, kTokens = kTileShapes[kShape].tokens;
  static constexpr int kRowWarps = kTileShapes[kShape].row_warps;
  // One warp's share, in groups of 32 weight rows and fragments of 16 tokens.
  static constexpr int kGroups = kRows / kRowWarps / kGroupRows;
  static constexpr int kFragments = kTokens / (kMathWarps / kRowWarps) / 16;
  static constexpr int kFragmentPairs = ceil_div(kFragments, 2);
  static constexpr int kTileBytes = tile_bytes(kFormat);
  static constexpr int kSliceStride = ceil_div(kTokens, kAtomRows) * kAtomBytes;
  static constexpr Stage kStage{kFormat, kRows, kTokens};
};

// Which row of a group is column `column` of its 8-column MMA number `mma`. This order gives each thread the
// sums of eight neighbouring rows, for one 16-byte store, and still spreads an ldmatrix over all banks.
__device__ __forceinline__ int row_of(int mma, int column) {
  return column / 2 * 8 + (mma ^ column / 2) * 2 + column % 2;
}

template <class C>
__device__ __forceinline__ void load(const Fp4Problem& p, const CUtensorMap* input_codes, uint32_t base,
                                     Ring ring) {
  constexpr int kScaleBytes = C::kStage.weights - C::kStage.input_scales, kTileGroups = C::kRows / kGroupRows;
  for_each_job<1, 1>(p, [&](const Fp4Job& job) {
    const uint8_t* scales = p.scales + job.token_tile * p.tiling.scale_band_bytes();
    const uint8_t* tiles[kTileGroups];
#pragma unroll
    for (int group = 0; group < kTileGroups; ++group)
      tiles[group] = group_tiles(p.weights, job.expert,
                                 stored_row<kGroupRows>(p, job.first_row + group * kGroupRows) / kGroupRows,
                                 C::kTileBytes);
#pragma unroll 1
    for (int k_tile = job.k_steps.begin; k_tile < job.k_steps.end; ++k_tile, ring.advance()) {
      ring.wait_empty();
      if (ptx::elect_sync()) {
        const uint32_t to = base + ring.stage() * C::kStage.bytes, full = ring.full_barrier();
        ptx::mbarrier_arrive_expect_tx(full, C::kStage.payload);
#pragma unroll
        for (int group = 0; group < kTileGroups; ++group) {
          ptx::cp_async_bulk(to + C::kStage.weights + group * C::kTileBytes,
                             tiles[group] + int64_t(k_tile) * C::kTileBytes, C::kTileBytes, full);
        }
        ptx::tma_load_2d(to, input_codes, k_tile * kRowBytes, job.tokens.begin, full);
        ptx::cp_async_bulk(to + C::kStage.input_scales, scales + int64_t(k_tile) * kScaleBytes, kScaleBytes,
                           full);
      }
      __syncwarp();
    }
  });
}

template <class C>
using Sums = float4[C::kGroups][C::kFragments][4];

// `weights` is the warp's first tile in the stage, and `first_token` counts from the start of the job's.
template <class C>
__device__ __forceinline__ void multiply_stage(Sums<C>& sums, uint32_t stage, uint32_t weights,
                                               int first_token) {
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  uint4 b[C::kGroups][4];
#pragma unroll
  for (int i = 0; i < 4 * C::kGroups; ++i)
    b[i / 4][i % 4] =
        ptx::ldmatrix_x4(weights + i / 4 * C::kTileBytes + chunk_offset(row_of(i % 4, lane % 8), lane / 8));

  uint32_t a_scales[C::kFragmentPairs], b_scales[C::kGroups];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int block = half * 64 / block_elems(C::kFormat);
    if (block % 4 == 0) {
#pragma unroll
      for (int pair = 0; pair < C::kFragmentPairs; ++pair) {
        const int token = first_token + 32 * pair + (8 * q + g) % (16 * C::kFragments);
        a_scales[pair] =
            ptx::ld_shared(stage + C::kStage.input_scales + block / 4 * C::kSliceStride + atom_offset(token));
      }
#pragma unroll
      for (int group = 0; group < C::kGroups; ++group)
        b_scales[group] = ptx::ld_shared(weights + group * C::kTileBytes + scale_offset(row_of(q, g), block));
    }
#pragma unroll
    for (int f = 0; f < C::kFragments; ++f) {
      const uint4 a = ptx::ldmatrix_x4(stage + (first_token + 16 * f) * kRowBytes +
                                       chunk_offset(lane % 16, 2 * half + lane / 16));
#pragma unroll
      for (int i = 0; i < 4 * C::kGroups; ++i) {
        const uint4& both = b[i / 4][i % 4];
        ptx::mma_m16n8k64_e2m1<C::kFormat>(sums[i / 4][f][i % 4], a,
                                           half ? uint2{both.z, both.w} : uint2{both.x, both.y},
                                           a_scales[f / 2], b_scales[i / 4], block % 4, f % 2, i % 4);
      }
    }
  }
}

// Moves pair `mma ^ q` of a thread's eight outputs, which MMA number `mma` made, to its place.
__device__ __forceinline__ uint4 in_row_order(uint4 pairs, int q) {
  if (q & 1) pairs = {pairs.y, pairs.x, pairs.w, pairs.z};
  return q & 2 ? uint4{pairs.z, pairs.w, pairs.x, pairs.y} : pairs;
}

template <class C>
__device__ __forceinline__ void multiply(const Fp4Problem& p, uint32_t base, Ring ring) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  const int first_group = warp % C::kRowWarps * C::kGroups,
            first_token = warp / C::kRowWarps * 16 * C::kFragments;
  for_each_job<1, 1>(p, [&](const Fp4Job& job) {
    // Fetched now, a row and a token to a lane, so that the epilogue waits for nothing.
    const int first_row = job.first_row + first_group * kGroupRows;
    PendingRow lane_rows[C::kGroups];
    float lane_scales[C::kFragmentPairs];
#pragma unroll
    for (int i = 0; i < C::kGroups; ++i)
      lane_rows[i] = PendingRow(p, job.expert, stored_row<kGroupRows>(p, first_row + i * kGroupRows + lane));
#pragma unroll
    for (int i = 0; i < C::kFragmentPairs; ++i) {
      const int token = first_token + 32 * i + lane % (16 * C::kFragments);
      lane_scales[i] = p.token_scales[int64_t(job.token_tile) * C::kTokens + token];
    }

    Sums<C> sums = {};
#pragma unroll 1
    for (int k_tile = job.k_steps.begin; k_tile < job.k_steps.end; ++k_tile, ring.advance()) {
      const uint32_t stage = base + ring.stage() * C::kStage.bytes;
      ring.wait_full();
      multiply_stage<C>(sums, stage, stage + C::kStage.weights + first_group * C::kTileBytes, first_token);
      __syncwarp();
      if (lane == 0) ptx::mbarrier_arrive(ring.empty_barrier());
    }

    if (C::kTokens <= kMaxSplitTokens && p.tiling.split_k > 1) {
      constexpr int kVectors = sizeof sums / sizeof(float4);
      auto& vectors = reinterpret_cast<float4(&)[kVectors]>(sums);
      const PartialSums<kMathThreads> partials(p, job);
      partials.save(0, vectors);
      if (!partials.is_last(kMathBarrier)) return;
      partials.add_up(0, vectors);
    }

    // With a gate, a warp's first group holds the gates of its second.
    const bool gates = C::kGroups == 2 && p.gate;
    uint4 held[2 * C::kFragments];
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group) {
      const RowTerms of_lane = lane_rows[group].template terms<ScaledInHardware>(p.dtype);
      RowTerms terms[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = row_of(i / 2, 2 * q + i % 2);
        terms[i] = {__shfl_sync(~0u, of_lane.factor, row), __shfl_sync(~0u, of_lane.bias, row)};
      }
#pragma unroll
      for (int eight = 0; eight < 2 * C::kFragments; ++eight) {
        const float scale = __shfl_sync(~0u, lane_scales[eight / 4], eight % 4 * 8 + g);
        const auto pack = [&](int mma) {
          const float4& v = sums[group][eight / 2][mma];
          return narrow_pair(terms[2 * mma].apply(eight % 2 ? v.z : v.x, scale),
                             terms[2 * mma + 1].apply(eight % 2 ? v.w : v.y, scale), p.dtype);
        };
        const uint4 outputs = in_row_order({pack(0), pack(1), pack(2), pack(3)}, q);
        const int token = job.tokens.begin + first_token + 8 * eight + g;
        if (group == 0) held[eight] = outputs;  // always, or its registers count as in use all the time
        if (token >= job.tokens.end) continue;
        if (!gates) {
          store_outputs(p, token, first_row + group * kGroupRows + 8 * q, outputs);
        } else if (group == 1) {
          store_outputs<true>(p, token, first_row / 2 + 8 * q, gated(p.gate, held[eight], outputs, p.dtype));
        }
      }
    }
  });
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    gemm(const __grid_constant__ Fp4Problem p, const __grid_constant__ CUtensorMap input_codes) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const uint32_t base = ptx::shared_address(memory);
  const Ring ring(base + p.stages * C::kStage.bytes, p.stages);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < p.stages) {
    ring.init_stage(threadIdx.x, 1, kMathWarps);
    ptx::fence_proxy_async();
  }
  if (warp == kMathWarps) {
    if (ptx::elect_sync()) ptx::prefetch_tensormap(&input_codes);
    prefetch_weights<1, 1>(p);
  }
  __syncthreads();
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (warp >= kMathWarps) {
    ptx::setmaxnreg_dec<kLoaderRegisters>();
    if (warp == kMathWarps) load<C>(p, &input_codes, base, ring);
  } else {
    ptx::setmaxnreg_inc<kMathRegisters>();
    multiply<C>(p, base, ring);
  }
}

}  // namespace tcgen::sm120

void tcgen::cuda::run_mma_fp4(const Call& call) {
  using namespace sm120;
  const Plan& plan = call.plan;
  const Fp4Problem p = fp4_problem(call);
  const int64_t row_bytes = p.tiling.code_row_bytes();
  const CUtensorMap input_codes = tensor_map(
      p.codes, {{row_bytes, 1, kRowBytes}, {p.m, row_bytes, plan.tokens}}, CU_TENSOR_MAP_SWIZZLE_64B);
  const Launch how{
      .grid = dim3(std::min(p.tiling.jobs(), call.card.sms)),
      .threads = kThreads,
      .smem_bytes = p.stages * Stage(p.weights.format, plan.rows, plan.tokens).bytes + kBarrierBytes,
      .overlap = true,
      .stream = call.stream};
  const int shape = std::ranges::find(kTileShapes, plan.tokens, &TileShape::tokens) - kTileShapes;
  fp4_input::launch<120>(p, call.stream);
  select_format(p.weights.format, [&](auto format) {
    select<0, 1, 2, 3>(
        shape, [&](auto index) { launch<gemm<Config<format.value, index.value>>>(how, p, input_codes); });
  });
}
