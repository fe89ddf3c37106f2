// Rounds a GEMM's input to E4M3 under one scale per row.
//
// A CTA takes one row, or a cluster a long one, and a thread 16 inputs at a time. A thread's first pieces
// wait in registers while the row's maximum is found, so that rows of up to 32768 inputs are read once.
#include "common/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/sizes.h"
#include "ptx/sync.cuh"
#include "quantize/fp8_input.cuh"

namespace tcgen::cuda {
namespace {

// From each warp's value to the largest in the cluster. Every warp sends its own to every CTA.
class ClusterMaximum {
 public:
  __device__ __forceinline__ ClusterMaximum() {
#if __CUDA_ARCH__ >= 900
    __shared__ uint64_t barrier_and_maximum[2];
    barrier_ = ptx::shared_address(barrier_and_maximum);
    if (threadIdx.x == 0) {
      barrier_and_maximum[1] = 0;
      ptx::mbarrier_init(barrier_, 1);
      ptx::mbarrier_arrive_expect_tx(barrier_, __clusterSizeInBlocks() * blockDim.x / 32 * 4);
    }
    ptx::barrier_cluster_arrive();
    ptx::barrier_cluster_wait();
#endif
  }

  __device__ __forceinline__ uint32_t operator()(uint32_t of_warp) const {
#if __CUDA_ARCH__ >= 900
    if (const uint32_t rank = threadIdx.x % 32; rank < __clusterSizeInBlocks())
      ptx::red_async_max(ptx::mapa(barrier_ + 8, rank), of_warp, ptx::mapa(barrier_, rank));
    ptx::mbarrier_wait(barrier_, 0);
#endif
    return ptx::ld_shared(barrier_ + 8);
  }

 private:
  uint32_t barrier_;
};

template <Dtype kDtype, bool kNamesBarriers, bool kCut>
__global__ void __launch_bounds__(kMaxRowThreads)
    fp8_input_kernel(const Problem problem, uint8_t* rounded, float* scales, const bool early,
                     const Divisor ctas) {
#if __CUDA_ARCH__ >= 890
  const int row = ctas.divide(blockIdx.x);
  const Range k_tiles = share(problem.weights.k_tiles, blockIdx.x - row * ctas, ctas);
  const auto* x = static_cast<const uint16_t*>(problem.x) + row * problem.x_stride + k_tiles.begin * kTileK;
  const int pieces = k_tiles.size() * (kTileK / 16),
            width = min(problem.k - k_tiles.begin * kTileK, 16 * pieces);
  rounded += (int64_t(row) * problem.weights.k_tiles + k_tiles.begin) * kTileK;
  begin_rounding<kNamesBarriers>(early);
  const std::conditional_t<kCut, ClusterMaximum, CtaMaximum> maximum{};
  ptx::griddepcontrol_wait();

  const auto load = [&](int piece) { return load_piece(x, piece, width); };
  Piece held[kHeldPieces];
  const auto for_each_piece = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kHeldPieces; ++i) use(threadIdx.x + i * blockDim.x, held[i]);
    for (int piece = threadIdx.x + kHeldPieces * blockDim.x; piece < pieces; piece += blockDim.x)
      use(piece, load(piece));
  };
#pragma unroll
  for (int i = 0; i < kHeldPieces; ++i) held[i] = load(threadIdx.x + i * blockDim.x);
  round_row<kDtype>(for_each_piece, pieces, rounded, scales + row, maximum);
#endif
}

}  // namespace

Input prepare_input(const Call& call) {
  const Problem& problem = call.problem;
  if (info(call.plan.kernel).activation_bits == 16) {
    return {static_cast<const uint8_t*>(problem.x), int64_t(problem.k) * 2, problem.x_stride * 2, nullptr};
  }
  const int k_tiles = problem.weights.k_tiles;
  auto* rounded = static_cast<uint8_t*>(call.scratch);
  auto* scales = reinterpret_cast<float*>(rounded + fp8_scales_offset(problem.m, k_tiles));
  const Input input{rounded, k_tiles * kTileK, k_tiles * kTileK, scales};
  if (call.prologue) return round_prologue(call, rounded, scales), input;
  select_dtype(problem.dtype, [&](auto dtype) {
    const int ctas = call.overlap() ? rounding_ctas(problem.m, problem.k, call.card.sms) : 1;
    const auto launch_for = [&](auto names_barriers, const Launch& how, bool early) {
      select<false, true>(ctas > 1, [&](auto cut) {
        constexpr bool kNamesBarriers = names_barriers() || cut();
        constexpr auto kKernel = fp8_input_kernel<dtype(), kNamesBarriers, cut()>;
        raise_smem_limit<kKernel>();
        launch<kKernel>(how, problem, rounded, scales, early, Divisor(ctas));
      });
    };
    plan_rounding(call, launch_for, ctas);
  });
  return input;
}

}  // namespace tcgen::cuda
