// Rounds a GEMM's input to E4M3 under one scale per row.
//
// A CTA takes one row and a thread 16 inputs at a time. A thread's first pieces wait in registers while
// the row's maximum is found, so that rows of up to 32768 inputs are read once.
#include "common/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/sizes.h"
#include "ptx/sync.cuh"
#include "quantize/fp8_input.cuh"

namespace tcgen::cuda {
namespace {

template <Dtype kDtype, bool kNamesBarriers>
__global__ void __launch_bounds__(kMaxRowThreads)
    fp8_input_kernel(const Problem problem, uint8_t* rounded, float* scales, const bool early) {
#if __CUDA_ARCH__ >= 890
  const auto* x = static_cast<const uint16_t*>(problem.x) + blockIdx.x * problem.x_stride;
  const int pieces = problem.weights.k_tiles * (kTileK / 16);
  rounded += int64_t(blockIdx.x) * pieces * 16;
  begin_rounding<kNamesBarriers>(early);
  ptx::griddepcontrol_wait();

  const auto load = [&](int piece) { return load_piece(x, piece, problem.k); };
  Piece held[kHeldPieces];
  const auto for_each_piece = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kHeldPieces; ++i) use(threadIdx.x + i * blockDim.x, held[i]);
    for (int piece = threadIdx.x + kHeldPieces * blockDim.x; piece < pieces; piece += blockDim.x)
      use(piece, load(piece));
  };
#pragma unroll
  for (int i = 0; i < kHeldPieces; ++i) held[i] = load(threadIdx.x + i * blockDim.x);
  round_row<kDtype>(for_each_piece, pieces, rounded, scales + blockIdx.x);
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
    plan_rounding(call, [&](auto names_barriers, const Launch& how, bool early) {
      raise_smem_limit<fp8_input_kernel<dtype(), names_barriers()>>();
      launch<fp8_input_kernel<dtype(), names_barriers()>>(how, problem, rounded, scales, early);
    });
  });
  return input;
}

}  // namespace tcgen::cuda
