// Rounds a row to E4M3 under one scale, in the order of k that Decoder8 produces. For a whole CTA or cluster.
#pragma once

#include "common/decode.cuh"
#include "common/launch.cuh"
#include "gemm/kernels.h"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace tcgen::cuda {

inline constexpr int kMaxRowThreads = 1024;
// The pieces that a thread keeps in registers.
inline constexpr int kHeldPieces = 2;

// 16 consecutive inputs.
struct Piece {
  uint32_t pairs[8];
};

// Zeros past the row's `width`, a multiple of 8.
__device__ __forceinline__ Piece load_piece(const uint16_t* row, int index, int width) {
  const uint4 a = ptx::ld_global_v4(row + 16 * index, 16 * index < width);
  const uint4 b = ptx::ld_global_v4(row + 16 * index + 8, 16 * index + 8 < width);
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

inline int row_threads(int pieces, int pieces_each = kHeldPieces) {
  return std::min(kMaxRowThreads, round_up(ceil_div(pieces, pieces_each), 32));
}

// A rounding kernel that follows a GEMM releases the next GEMM at once, which then sets itself up meanwhile.
// But early CTAs all crowd onto the first SMs that have room. Short rows fit beside a GEMM's CTA, and hold an
// SM to kEarlyRowsPerSm by each naming 16 of its 64 barriers. Long ones do not fit, unless they are cut
// among `ctas`, and claim shared memory.
// Calls use(names_barriers, launch, early), where the first is an std::bool_constant.
template <class Use>
void plan_rounding(const Call& call, Use use, int ctas = 1) {
  constexpr int kReservedBytes = 2048;
  const int m = call.problem.m,
            threads = row_threads(ceil_div(call.problem.weights.k_tiles, ctas) * (kTileK / 16));
  const bool spreads = call.overlap() && rounds_in_one_wave(call),
             is_long = call.problem.k > ctas * kMaxRowBesideGemm;
  const int claim =
      spreads && is_long ? call.card.smem_bytes / (ceil_div(m, call.card.sms) + 1) + kReservedBytes : 0;
  const Launch how{.grid = dim3(m * ctas),
                   .threads = threads,
                   .smem_bytes = claim,
                   .cluster = ctas,
                   .overlap = call.overlap(),
                   .stream = call.stream};
  select<false, true>(spreads && !is_long,
                      [&](auto names_barriers) { use(names_barriers, how, call.follows_gemm); });
}

template <bool kNamesBarriers>
__device__ __forceinline__ void begin_rounding(bool early) {
  if (!early) ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (kNamesBarriers) ptx::bar_sync(15, blockDim.x);
}

// From each warp's value to the largest in the CTA.
struct CtaMaximum {
  __device__ __forceinline__ uint32_t operator()(uint32_t of_warp) const {
#if __CUDA_ARCH__ >= 890
    __shared__ uint32_t maxima[kMaxRowThreads / 32];
    const int lane = threadIdx.x % 32;
    if (lane == 0) maxima[threadIdx.x / 32] = of_warp;
    __syncthreads();
    of_warp = __reduce_max_sync(~0u, lane < blockDim.x / 32 ? maxima[lane] : 0);
#endif
    return of_warp;
  }
};

// for_each_piece(use) calls use(index, piece) for this thread's pieces.
template <Dtype kDtype, class ForEachPiece, class Maximum = CtaMaximum>
__device__ __forceinline__ void round_row(ForEachPiece for_each_piece, int pieces, uint8_t* rounded,
                                          float* scale, Maximum maximum = {}) {
#if __CUDA_ARCH__ >= 890
  constexpr float kMinAmax = 0x1p-116f;  // keeps the gain finite for a row of zeros
  const auto widen = [](uint32_t pair, int half) {
    return half ? __high2float(Pair<kDtype>::vector(pair)) : __low2float(Pair<kDtype>::vector(pair));
  };

  // Magnitudes order as integers do, with NaN on top: it reaches the scale and so the whole output row.
  uint32_t top = 0;
  for_each_piece([&](int, const Piece& piece) {
#pragma unroll
    for (uint32_t pair : piece.pairs) top = __vmaxu2(top, pair & 0x7FFF7FFF);
  });
  top = maximum(__reduce_max_sync(~0u, max(top & 0xFFFF, top >> 16)));
  float amax = widen(top, 0);
  if (amax < kMinAmax) amax = kMinAmax;
  const float gain = kE4m3Max / amax;
  if (threadIdx.x == 0) *scale = amax * float(1.0 / kE4m3Max);

  for_each_piece([&](int index, const Piece& piece) {
    if (index >= pieces) return;
    const auto value = [&](int nibble) {
      return widen(piece.pairs[k_of_nibble(nibble) / 2], k_of_nibble(nibble) % 2) * gain;
    };
#pragma unroll
    for (int nibble = 0; nibble < 16; nibble += 4) {
      *reinterpret_cast<uint32_t*>(rounded + index / 8 * kTileK + fp8_position(index % 8, nibble)) =
          ptx::cvt_e4m3x4_f32(value(nibble), value(nibble + 1), value(nibble + 2), value(nibble + 3));
    }
  });
#endif
}

}  // namespace tcgen::cuda
