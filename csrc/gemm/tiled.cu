// The GEMM for many tokens on mma.sync: 16-bit input from sm_75 on, E4M3 input on sm_89.
//
// Each warp owns one group of 32 weight rows and all of the CTA's tokens, so every weight is decoded once per
// CTA. A stage holds one k tile of both operands and is filled by cp.async; one barrier per stage both
// publishes it and frees the previous one. When there are too few tiles, CTAs split K and a second kernel
// adds up their fp32 sums in a fixed order.
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/parts.cuh"
#include "gemm/sizes.h"

namespace tcgen::cuda {
namespace {

constexpr int kMaxThreads = 256;

template <Dtype kDtype_, Format kFormat_, bool kFp8_, int kTokens_>
struct Config {
  static constexpr Dtype kDtype = kDtype_;
  static constexpr Format kFormat = kFormat_;
  static constexpr bool kFp8 = kFp8_;
  static constexpr int kTokens = kTokens_;

  using Decoder = std::conditional_t<kFp8, Decoder8<kFormat>, Decoder16<kDtype, kFormat>>;
  using Sums = float[kTokens / 8][2][4];
  static constexpr int kTileBytes = tile_bytes(kFormat);
  static constexpr int kUnits = kFp8 ? 8 : 16;  // of 16 bytes, in one token's k tile
#ifdef __CUDA_ARCH__
  static constexpr bool kRunsHere =
      kFp8 ? __CUDA_ARCH__ == 890 : kDtype == Dtype::kFp16 || __CUDA_ARCH__ >= 800;
#else
  static constexpr bool kRunsHere = true;
#endif

  // Swizzled so that neither the copies nor the reads below meet bank conflicts.
  static constexpr int input_offset(int token, int unit) {
    return (token * kUnits + (kFp8 ? unit ^ token % 8 : unit ^ unit / 8 * 2 ^ token % 2)) * 16;
  }
};

struct Params {
  Problem problem;
  const uint8_t* input;
  int64_t input_stride, input_bytes;  // of one token
  const float* input_scales;
  TileOrder order;
  Parts parts;
  int stages;
};

template <class C>
__device__ __forceinline__ void copy_stage(const Params& p, Range tokens, const uint8_t* tiles, int k_tile,
                                           uint32_t input_stage, uint32_t weight_stage) {
  const int lane = threadIdx.x % 32, unit = threadIdx.x % C::kUnits;
#pragma unroll
  for (int offset = 0; offset < C::kTileBytes; offset += 32 * 16) {
    if (offset + 16 * lane < C::kTileBytes) {
      ptx::cp_async_16(weight_stage + offset + 16 * lane,
                       tiles + int64_t(k_tile) * C::kTileBytes + offset + 16 * lane);
    }
  }
  const int64_t byte = (int64_t(k_tile) * C::kUnits + unit) * 16;
  const bool in_row = byte < p.input_bytes;
  const uint8_t* input = p.input + tokens.begin * p.input_stride + (in_row ? byte : 0);
#pragma unroll 4
  for (int token = threadIdx.x / C::kUnits; token < C::kTokens; token += blockDim.x / C::kUnits) {
    const bool present = token < tokens.size();
    ptx::cp_async_16(input_stage + C::input_offset(token, unit),
                     input + (present ? token : 0) * p.input_stride, in_row && present);
  }
}

template <class C>
__device__ __forceinline__ void multiply_stage(typename C::Sums& sums,
                                               const typename C::Decoder (&decoders)[2], uint32_t input_stage,
                                               uint32_t weight_stage, int first_row,
                                               StripSteps<int> strip_steps) {
  const int lane = threadIdx.x % 32, row = lane / 4, chunk = lane % 4;
  uint4 codes[4], fragments[2][4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    codes[i] = ptx::ld_shared_v4(weight_stage + chunk_offset(first_row + row, chunk) +
                                 i / 2 * strip_steps.codes + i % 2 * 8 * kRowBytes);
  const uint32_t scales = weight_stage + chunk_scale_offset(C::kFormat, first_row + row, chunk);
  const uint2 scale_words[] = {ptx::ld_shared_v2(scales), ptx::ld_shared_v2(scales + strip_steps.scales)};

#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      if constexpr (!C::kFp8) {
        C::Decoder::block(half_of(codes[2 * strip], half), half_of(codes[2 * strip + 1], half),
                          decoders[strip].scales(scale_words[strip],
                                                 scale_selector(chunk_scale_byte(C::kFormat, chunk, half))),
                          fragments[strip]);
      } else if (half == 0) {
        const typename C::Decoder::Tables tables[2] = {decoders[strip].tables(scale_words[strip], chunk, 0),
                                                       decoders[strip].tables(scale_words[strip], chunk, 1)};
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          fragments[strip][step] = C::Decoder::fragment(codes[2 * strip], codes[2 * strip + 1], tables, step);
        }
      }
    }
#pragma unroll
    for (int block = 0; block < C::kTokens / 8; ++block) {
      const uint32_t inputs = input_stage + C::input_offset(8 * block, 0);
      if constexpr (C::kFp8) {
        const uint4 b = ptx::ldmatrix_x4(inputs + C::input_offset(lane % 8, 4 * half + lane / 8));
#pragma unroll
        for (int strip = 0; strip < 2; ++strip) {
          ptx::mma_m16n8k32_e4m3(sums[block][strip], fragments[strip][2 * half], b.x, b.y);
          ptx::mma_m16n8k32_e4m3(sums[block][strip], fragments[strip][2 * half + 1], b.z, b.w);
        }
      } else {
        const uint4 first = ptx::ld_shared_v4(inputs + C::input_offset(row, 4 * chunk + 2 * half));
        const uint4 second = ptx::ld_shared_v4(inputs + C::input_offset(row, 4 * chunk + 2 * half + 1));
#pragma unroll
        for (int strip = 0; strip < 2; ++strip)
          mma_block<C::kDtype>(sums[block][strip], fragments[strip], first, second);
      }
    }
  }
}

template <class C>
__device__ __forceinline__ float2 input_scales(const Params& p, Range tokens, int block) {
  return C::kFp8 ? fragment_scales(p.input_scales + tokens.begin, block) : float2{1, 1};
}

template <class C>
__global__ void __launch_bounds__(kMaxThreads, C::kTokens <= 32 ? 2 : 1)
    tiled_kernel(const __grid_constant__ Params p) {
  if constexpr (C::kRunsHere) {
    using Decoder = typename C::Decoder;
    extern __shared__ __align__(128) uint8_t smem[];
    const Problem& problem = p.problem;
    const Weights& weights = problem.weights;
    const int warp = threadIdx.x / 32, rows = blockDim.x;
    ptx::griddepcontrol_wait();
    ptx::griddepcontrol_launch_dependents();
    const TileIndex index = p.order[blockIdx.x];
    const auto [tokens, expert] = find_token_tile(problem, index.token, C::kTokens);
    if (tokens.size() == 0) return;
    const int first_row = index.row * rows + warp * kGroupRows;
    const Dtype dtype = C::kFp8 ? problem.dtype : C::kDtype;
    const Range k_tiles = share(weights.k_tiles, blockIdx.y, p.parts.count);
    const uint8_t* tiles =
        group_tiles(weights, expert, stored_row<kGroupRows>(problem, first_row) / kGroupRows, C::kTileBytes);

    const TiledSmem layout(C::kFormat, C::kFp8, rows, C::kTokens, p.stages);
    const auto input_stage = [&](int stage) { return ptx::shared_address(smem) + stage * layout.stage; };
    const auto weight_stage = [&](int stage, int group) {
      return input_stage(stage) + layout.input_stage + group * C::kTileBytes;
    };
    const StripPlace strip = first_strip(problem, warp);

    LaneRows lane_rows(problem, expert, first_row);
    lane_rows.load_bias(problem, expert, first_row);
    const Decoder decoders[2] = {lane_rows.decoder<Decoder>(0), lane_rows.decoder<Decoder>(1)};

    // The first stages - 1 rounds only fill the pipeline.
    typename C::Sums sums = {};
#pragma unroll 1
    for (int k_tile = k_tiles.begin - p.stages + 1, filling = 0; k_tile < k_tiles.end; ++k_tile) {
      ptx::cp_async_wait_pending(p.stages - 2);
      __syncthreads();
      if (const int ahead = k_tile + p.stages - 1; ahead < k_tiles.end) {
        copy_stage<C>(p, tokens, tiles, ahead, input_stage(filling), weight_stage(filling, warp));
      }
      ptx::cp_async_commit_group();
      if (++filling == p.stages) filling = 0;
      if (k_tile >= k_tiles.begin)
        multiply_stage<C>(sums, decoders, input_stage(filling), weight_stage(filling, strip.group), strip.row,
                          {problem, C::kTileBytes});
    }

    const Output<2> output(problem, tokens, first_row, lane_rows.terms<Decoder>(dtype), dtype);
    const auto for_each_block = [&](auto use) {
#pragma unroll
      for (int block = 0; block < C::kTokens / 8; ++block) {
        if (8 * block >= tokens.size()) break;
        use(block);
      }
    };
    if (p.parts.count == 1) {
      return output.write([&](auto store) {
        for_each_block([&](int block) { store(block, sums[block], input_scales<C>(p, tokens, block)); });
      });
    }
    for_each_block([&](int block) {
      float4* part = p.parts.at(blockIdx.y * gridDim.x + blockIdx.x, block, 2 * warp);
      ptx::st_global_v4(part, sums[block][0]), ptx::st_global_v4(part + 32, sums[block][1]);
    });
  }
}

template <Dtype kDtype, Format kFormat, bool kFp8>
void launch_tiled(const Call& call, const Params& p) {
  const Plan& plan = call.plan;
  const Launch how{.grid = dim3(p.order.count(), plan.k_parts),
                   .threads = plan.rows,
                   .smem_bytes = TiledSmem(kFormat, kFp8, plan.rows, plan.tokens, plan.stages).total,
                   .overlap = call.overlap(),
                   .stream = call.stream};
  select<32, 64, 128>(plan.tokens, [&](auto tokens) {
    using C = Config<kDtype, kFormat, kFp8, tokens()>;
    launch<tiled_kernel<C>>(how, p);
    if (plan.k_parts > 1) add_parts<typename C::Decoder>(call, p.parts, p.order, p.input_scales);
  });
}

}  // namespace

void run_tiled(const Call& call) {
  const Plan& plan = call.plan;
  const Problem& problem = call.problem;
  const bool fp8 = plan.kernel == Kernel::kTiledFp8;
  const Input input = prepare_input(call);
  const TileOrder order{ceil_div(problem.weights.n, plan.rows),
                        count_token_tiles(problem.m, problem.experts, plan.tokens), 8};
  const Params p{.problem = problem,
                 .input = input.bytes,
                 .input_stride = input.stride_bytes,
                 .input_bytes = input.row_bytes,
                 .input_scales = input.scales,
                 .order = order,
                 .parts = make_parts(call, 0, order.count()),
                 .stages = plan.stages};
  select_format(problem.weights.format, [&](auto format) {
    // With E4M3 input the dtype matters to the epilogue alone, which reads it at run time.
    if (fp8) return launch_tiled<Dtype::kFp16, format(), true>(call, p);
    select_dtype(problem.dtype, [&](auto dtype) { launch_tiled<dtype(), format(), false>(call, p); });
  });
}

}  // namespace tcgen::cuda
