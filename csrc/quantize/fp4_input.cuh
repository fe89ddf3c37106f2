// Rounds a layer's input to FP4, into the layout of gemm/fp4_tiling.h, with the bits of
// `simulate_fp4_input` in tcgen_ops/formats.py. One CTA takes one row, and one thread 16 values at a time.
//
// A row that holds NaN or inf gets NaN as its scale, which the GEMM's epilogue hands to all of its outputs.
#pragma once

#include "common/launch.cuh"
#include "gemm/fp4_common.cuh"
#include "ptx/fp4.cuh"

namespace tcgen::fp4_input {

inline constexpr int kMaxThreads = 512;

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
  __device__ uint32_t top_bits() const {
    uint32_t top = 0;
#pragma unroll
    for (const uint32_t pair : pairs) top = __vmaxu2(top, pair & 0x7FFF7FFF);
    return max(top >> 16, top & 0xFFFF);
  }
};

template <Dtype kDtype>
__device__ __forceinline__ float widen(uint32_t bits) {
  return kDtype == Dtype::kBf16 ? float_of(bits << 16) : __half2float(__ushort_as_half(bits));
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
    top = max(top, Run(row, 16 * run, p.k).top_bits());
  const float amax = widen<kDtype>(max_over_cta(top));
  const float global_scale =
      kFormat == Format::kNvfp4 && amax > 0 ? fminf(kE2m1Max * kE4m3Max / amax, 0x1p116f) : 1;
  if (threadIdx.x == 0) p.token_scales[blockIdx.x] = isfinite(amax) ? 1 / global_scale : NAN;

  // The second pass finds the row in L1.
  uint2* codes = reinterpret_cast<uint2*>(p.codes + token * tiling.code_row_bytes());
  for (int run = threadIdx.x; run < runs; run += blockDim.x) {
    const Run values(row, 16 * run, p.k);
    top = values.top_bits();
    if (kFormat == Format::kMxfp4) top = max(top, __shfl_xor_sync(3u << (threadIdx.x & 30), top, 1));
    const uint32_t scale = absmax_scale(kFormat, widen<kDtype>(top), global_scale);
    const float per_step =
        kFormat == Format::kNvfp4 ? global_scale / E4m3::decode(scale) : float_of((254 - scale) << 23);
    float steps[2][8];
#pragma unroll
    for (int nibble = 0; nibble < 16; ++nibble) {
      const int k = k_of_nibble(nibble);
      steps[nibble / 8][nibble % 8] = widen<kDtype>(values.pairs[k / 2] >> k % 2 * 16) * per_step;
    }
    codes[run] = {ptx::cvt_e2m1x8(steps[0]), ptx::cvt_e2m1x8(steps[1])};
    const int block = run / (block_elems(kFormat) / 16);
    scales[block / 4 * slice_stride + block % 4] = scale;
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
