// Quantizing and dequantizing weights. A job is a function of an index, so that a CPU thread and a
// CUDA thread run the same code.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "common/numbers.h"

namespace tcgen {

// Rounds one block of a row-major matrix to the nearest codes, in the row-major layout of files.
struct QuantizeJob {
  const void* matrix;
  Dtype dtype;
  int64_t n, k;
  const float* global_scales;  // one per row; null means MXFP4
  uint8_t* codes;
  uint8_t* scales;

  TCGEN_INLINE Format format() const { return global_scales ? Format::kNvfp4 : Format::kMxfp4; }
  TCGEN_INLINE int64_t blocks_per_row() const { return ceil_div(k, block_elems(format())); }
  TCGEN_INLINE int64_t count() const { return n * blocks_per_row(); }

  TCGEN_INLINE void operator()(int64_t block) const {
    global_scales ? run<Format::kNvfp4>(block) : run<Format::kMxfp4>(block);
  }

  template <Format kFormat>
  TCGEN_INLINE void run(int64_t block) const {
    constexpr int kElems = block_elems(kFormat);
    const int64_t row = block / blocks_per_row(), first = block % blocks_per_row() * kElems;
    float values[kElems], amax = 0;
    for (int i = 0; i < kElems; ++i) {
      values[i] = first + i < k ? load_as_float(matrix, dtype, row * k + first + i) : 0;
      amax = fabsf(values[i]) > amax ? fabsf(values[i]) : amax;
    }
    const float global_scale = global_scales ? global_scales[row] : 1;
    const uint32_t scale = absmax_scale(kFormat, amax, global_scale);
    const float step = block_step(kFormat, scale, global_scale);
    scales[block] = scale;
    for (int word = 0; word < kElems / 8; ++word) {
      uint32_t packed = 0;
      for (int i = 0; i < 8; ++i) packed |= encode_e2m1(values[8 * word + i] / step) << 4 * i;
      reinterpret_cast<uint32_t*>(codes)[block * (kElems / 8) + word] = packed;
    }
  }
};

// Stores `values` as run number `index` of an aligned array, in whole vectors.
template <int kCount>
TCGEN_INLINE void store_run(void* array, Dtype dtype, int64_t index, const float (&values)[kCount]) {
  const auto store = [&](auto convert) {
    struct alignas(16) Run {
      decltype(convert(0.0f)) values[kCount];
    } run;
    for (int i = 0; i < kCount; ++i) run.values[i] = convert(values[i]);
    static_cast<Run*>(array)[index] = run;
  };
  if (dtype == Dtype::kFp32) return store([](float value) { return value; });
#ifdef __CUDA_ARCH__
  if (dtype == Dtype::kBf16)
    return store([](float v) { return __bfloat16_as_ushort(__float2bfloat16_rn(v)); });
  store([](float value) { return __half_as_ushort(__float2half_rn(value)); });
#else
  if (dtype == Dtype::kBf16) return store([](float value) { return narrow(value, Dtype::kBf16); });
  store([](float value) { return narrow(value, Dtype::kFp16); });
#endif
}

// Decodes 16 consecutive weights of one row of tiles into a row-major matrix.
struct DequantizeJob {
  Weights weights;
  int64_t k;
  void* matrix;
  Dtype dtype;

  TCGEN_INLINE int64_t count() const { return weights.n * ceil_div(k, 16); }

  TCGEN_INLINE void operator()(int64_t index) const {
    const int64_t row = index / ceil_div(k, 16), first = index % ceil_div(k, 16) * 16;
    const int64_t tile_index = row / kGroupRows * weights.k_tiles + first / kTileK;
    const uint8_t* tile = weights.tiles + tile_index * tile_bytes(weights.format);
    const int tile_row = row % kGroupRows, tile_k = first % kTileK;
    const RowInfo info = weights.rows[row];
    const uint32_t scale = tile[scale_offset(tile_row, tile_k / block_elems(weights.format))];
    const float step = block_step(weights.format, scale, info.tensor_scale, info.divides);
    const auto codes =
        *reinterpret_cast<const uint64_t*>(tile + chunk_offset(tile_row, tile_k / 32) + tile_k % 32 / 2);

    float values[16];
    for (int i = 0; i < 16; ++i) values[k_of_nibble(i)] = decode_e2m1(uint32_t(codes >> 4 * i)) * step;
    if (k % 16 == 0) return store_run(matrix, dtype, index, values);
    for (int i = 0; i < 16; ++i) {
      if (first + i < k) store_float(matrix, dtype, row * k + first + i, values[i]);
    }
  }
};

namespace cuda {

// Runs job(0) ... job(count - 1). convert.cu lists the jobs.
template <class Job>
void run(const Job& job, void* stream);

}  // namespace cuda
}  // namespace tcgen
