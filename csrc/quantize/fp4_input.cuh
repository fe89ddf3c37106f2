// Rounds a layer's input to FP4, into the layout of gemm/fp4_tiling.h, with the bits of
// `simulate_fp4_input` in tcgen_ops/formats.py. One CTA takes one row, and one thread 16 values at a time.
//
// A row that holds NaN or inf gets NaN as its scale, which the GEMM's epilogue hands to all of its outputs.
#pragma once

#include <cuda_fp8.h>

#include "common/launch.cuh"
#include "gemm/fp4_common.cuh"
#include "ptx/bits.cuh"
#include "ptx/fp4.cuh"

namespace tcgen::fp4_input {

inline constexpr int kMaxThreads = 512;
// The scale that puts a row's largest magnitude at 6. The one that puts it at 4 is an E4M3 number too.
inline constexpr float kTopScale = 256;

// Sixteen 16-bit values, zero past the end of the row.
struct Run {
  uint32_t pairs[8];

  __device__ Run(const uint16_t* row, int first, int k) {
    const uint4 low = ptx::ld_global_v4(row + first, first < k);
    const uint4 high = ptx::ld_global_v4(row + first + 8, first + 8 < k);
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    memcpy(pairs, words, sizeof pairs);
  }

  // Magnitudes order as their bits do, with inf and NaN on top.
  template <Dtype kDtype>
  __device__ uint32_t top_bits() const {
    uint32_t top = pairs[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) top = ptx::max_abs_x2<kDtype == Dtype::kBf16>(top, pairs[i]);
    return ptx::max_abs_x2<kDtype == Dtype::kBf16>(top, top >> 16) & 0x7FFF;
  }
};

template <Dtype kDtype>
__device__ __forceinline__ float widen(uint32_t bits) {
  return kDtype == Dtype::kBf16 ? float_of(bits << 16) : __half2float(__ushort_as_half(bits));
}

// A run in units of a block's step, in the order of its nibbles.
template <Dtype kDtype>
struct Steps {
  float values[2][8];

  __device__ Steps(const Run& run, float per_step) {
#pragma unroll
    for (int nibble = 0; nibble < 16; nibble += 2) {
      const auto input = [&](int k) { return widen<kDtype>(run.pairs[k / 2] >> k % 2 * 16); };
      const float2 two =
          __fmul2_rn({input(k_of_nibble(nibble)), input(k_of_nibble(nibble + 1))}, {per_step, per_step});
      values[nibble / 8][nibble % 8] = two.x;
      values[nibble / 8][nibble % 8 + 1] = two.y;
    }
  }

  __device__ uint2 codes() const { return {ptx::cvt_e2m1x8(values[0]), ptx::cvt_e2m1x8(values[1])}; }

  // Four magnitudes as bytes, in 32nds. From 1024 on, the last place of an fp16 number is 1.
  __device__ uint32_t fine_bytes(int quad) const {
    const auto pair = [](const float* two) {
      const __half2 magnitudes = __habs2(__floats2half2_rn(two[0], two[1]));
      return std::bit_cast<uint32_t>(
          __half2_raw(__hfma2(magnitudes, __float2half2_rn(32), __float2half2_rn(1024))));
    };
    const float* four = values[quad / 2] + quad % 2 * 4;
    return ptx::prmt(pair(four), pair(four + 2), 0x6420);
  }
};

struct Rounded {
  uint2 codes;
  uint32_t scale;
};

// Orders as the squared error of `codes` under `scale` does. `fine` is the input under `fine_scale`.
// Only the last product rounds, so the compiler may fuse the others as it likes.
__device__ __forceinline__ float loss(uint2 codes, float scale, const uint32_t (&fine)[4], float fine_scale) {
  uint32_t squares = 0, products = 0;
#pragma unroll
  for (int quad = 0; quad < 4; ++quad) {
    const uint32_t magnitudes = (quad < 2 ? codes.x : codes.y) & 0x77777777;
    const uint32_t halves =
        ptx::prmt(0x03020100, 0x0C080604, quad % 2 ? ptx::high_half(magnitudes) : magnitudes);
    squares = __dp4a(halves, halves, squares);
    products = __dp4a(halves, fine[quad], products);
  }
  return scale * (scale * float(squares) - fine_scale / 8 * float(products));
}

// The bits of `1 / scale`: no E4M3 number needs the care that a division takes.
__device__ __forceinline__ float reciprocal(float scale) {
  const float guess = ptx::rcp(scale);
  return fmaf(guess, fmaf(-scale, guess, 1), guess);
}

// Puts the largest magnitude at 6 or at 4, whichever errs less.
template <Dtype kDtype>
__device__ __forceinline__ Rounded round_to_nvfp4(const Run& run, float global_scale) {
  const float amax = widen<kDtype>(run.top_bits<kDtype>());
  const auto scale_for = [&](float per_top) { return fmaxf(amax * (global_scale * per_top), 0x1p-9f); };
  const uint32_t bytes =
      __nv_cvt_float2_to_fp8x2({scale_for(1.0 / 6), scale_for(1.0 / 4)}, __NV_SATFINITE, __NV_E4M3);
  const uint32_t scales = ptx::cvt_f16x2_e4m3x2(bytes);
  const float six = widen<Dtype::kFp16>(scales), four = widen<Dtype::kFp16>(scales >> 16);
  const uint2 at_six = Steps<kDtype>(run, global_scale * reciprocal(six)).codes();
  const Steps<kDtype> steps(run, global_scale * reciprocal(four));
  const uint2 at_four = steps.codes();
  const uint32_t fine[] = {steps.fine_bytes(0), steps.fine_bytes(1), steps.fine_bytes(2),
                           steps.fine_bytes(3)};
  return loss(at_four, four, fine, four) < loss(at_six, six, fine, four) ? Rounded{at_four, bytes >> 8}
                                                                         : Rounded{at_six, bytes};
}

// Two neighbouring threads share a block.
template <Dtype kDtype>
__device__ __forceinline__ Rounded round_to_mxfp4(const Run& run) {
  const uint32_t own = run.top_bits<kDtype>(),
                 top = max(own, __shfl_xor_sync(3u << (threadIdx.x & 30), own, 1));
  const uint32_t scale = absmax_scale(Format::kMxfp4, widen<kDtype>(top), 1);
  return {Steps<kDtype>(run, float_of((254 - scale) << 23)).codes(), scale};
}

__device__ __forceinline__ uint32_t max_over_cta(uint32_t value) {
  __shared__ uint32_t of_warp[kMaxThreads / 32];
  const unsigned lane = threadIdx.x % 32;
  value = __reduce_max_sync(~0u, value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0u, lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

// kFamily only keeps apart the copies that the two families' files compile.
template <int kFamily, Format kFormat, Dtype kDtype>
__global__ void __launch_bounds__(kMaxThreads) kernel(const __grid_constant__ Fp4Problem p) {
  // In this order: the layer after the GEMM may read its weights early, trusting that all before us has
  // ended.
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const Fp4Tiling& tiling = p.tiling;
  for (int i = threadIdx.x; blockIdx.x == 0 && i < tiling.counters(); i += blockDim.x) p.counters[i] = 0;

  const int token_tile = blockIdx.x / tiling.tokens, slot = blockIdx.x % tiling.tokens;
  const TokenTile found = find_token_tile(p, token_tile, tiling.tokens);
  if (slot == 0 && threadIdx.x == 0) p.token_tiles[token_tile] = found;
  const Range tokens = found.tokens;
  if (!tokens.size()) return;
  uint8_t* scales = p.scales + token_tile * tiling.scale_band_bytes() + atom_offset(slot);
  const int64_t slice_stride = tiling.atoms() * kAtomBytes;
  if (slot >= tokens.size()) {
    // The MMA reads the scales of a tile's surplus rows too.
    for (int slice = threadIdx.x; slice < tiling.k_tiles * slices_per_tile(kFormat); slice += blockDim.x)
      *reinterpret_cast<uint32_t*>(scales + slice * slice_stride) = 0;
    if (threadIdx.x == 0) p.token_scales[blockIdx.x] = 0;
    return;
  }

  const int token = tokens.begin + slot, runs = tiling.k_tiles * (kTileK / 16);
  const uint16_t* row = static_cast<const uint16_t*>(p.x) + token * p.x_stride;
  uint32_t top = 0;
#pragma unroll 2
  for (int run = threadIdx.x; run < runs; run += blockDim.x)
    top = max(top, Run(row, 16 * run, p.k).top_bits<kDtype>());
  const float amax = widen<kDtype>(max_over_cta(top));
  const float global_scale =
      kFormat == Format::kNvfp4 && amax > 0 ? fminf(kE2m1Max * kTopScale / amax, 0x1p116f) : 1;
  if (threadIdx.x == 0) p.token_scales[blockIdx.x] = isfinite(amax) ? 1 / global_scale : NAN;

  // The second pass finds the row in L1.
  uint2* codes = reinterpret_cast<uint2*>(p.codes + token * tiling.code_row_bytes());
  for (int run = threadIdx.x; run < runs; run += blockDim.x) {
    const Run values(row, 16 * run, p.k);
    const Rounded rounded = kFormat == Format::kNvfp4 ? round_to_nvfp4<kDtype>(values, global_scale)
                                                      : round_to_mxfp4<kDtype>(values);
    codes[run] = rounded.codes;
    const unsigned block = run / (block_elems(kFormat) / 16);
    scales[block / 4 * slice_stride + block % 4] = rounded.scale;
  }
}

template <int kFamily>
void launch(const Fp4Problem& p, void* stream) {
  // Few rows want the shortest chain of loads; many rows want more of them on an SM at once.
  const int runs_per_thread = p.m > 512 ? 2 : 1;
  const int threads = std::min(kMaxThreads, round_up(p.tiling.k_tiles * (kTileK / 16) / runs_per_thread, 32));
  const cuda::Launch how{
      .grid = dim3(p.tiling.slots()), .threads = threads, .overlap = true, .stream = stream};
  cuda::select_format(p.weights.format, [&](auto format) {
    cuda::select_dtype(p.dtype,
                       [&](auto dtype) { cuda::launch<kernel<kFamily, format.value, dtype.value>>(how, p); });
  });
}

}  // namespace tcgen::fp4_input
