// The one layout in which a layer holds its weights, on every device and for every kernel.
// tcgen_ops/ops/layout.py writes it; docs/kernels.md gives the reasons.
//
//   weights  [ceil(N / 32) groups][ceil(K / 128) k tiles][tile], padded with zero codes and scales
//   tile     32 rows x 64 bytes of codes, then the scale slices of those rows
//   row      four 16-byte chunks of 32 k, stored with the tensor cores' 64-byte swizzle
//   block    16 k in 8 bytes, in the nibble order of `k_of_nibble`
//   slice    128 bytes: [row % 8][row / 8][4 consecutive scales]. NVFP4 has two, MXFP4 one.
//
// The slices of four consecutive groups form one 512-byte scale atom of Blackwell's tensor cores, in
// which row 32 w + 8 u + g of the 128 takes the place of tensor-core row 32 u + 8 w + g.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TCGEN_SHARED_FN __host__ __device__ constexpr
#else
#define TCGEN_SHARED_FN constexpr
#endif

namespace tcgen {

enum class Format { kNvfp4, kMxfp4 };

template <class A, class B>
TCGEN_SHARED_FN A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
TCGEN_SHARED_FN A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

inline constexpr int kGroupRows = 32;
inline constexpr int kTileK = 128;
inline constexpr int kRowBytes = kTileK / 2;
inline constexpr int kChunkBytes = 16;
inline constexpr int kCodeBytes = kGroupRows * kRowBytes;
inline constexpr int kSliceBytes = 128;

TCGEN_SHARED_FN int block_elems(Format format) { return format == Format::kNvfp4 ? 16 : 32; }

TCGEN_SHARED_FN int tile_bytes(Format format) {
  return kCodeBytes + kGroupRows * kTileK / block_elems(format);
}

// Offset in a tile of the chunk that holds k = 32 * chunk ... 32 * chunk + 31 of `row`.
TCGEN_SHARED_FN int chunk_offset(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (row >> 1 & 3)) * kChunkBytes;
}

// Offset in a tile of the scale of `row`'s block number `block`.
TCGEN_SHARED_FN int scale_offset(int row, int block) {
  return kCodeBytes + block / 4 * kSliceBytes + row % 8 * 16 + row / 8 * 4 + block % 4;
}

// Which of 16 consecutive k the nibble at this position of their 8 bytes holds (low nibble first).
// Neighbours in k sit 16 bits apart, so they decode as one half2, and bytes 0 and 2, or 1 and 3, of a
// word are all that one lane of an MMA fragment takes from the block.
TCGEN_SHARED_FN int k_of_nibble(int nibble) {
  return (nibble >> 2 & 1) + 2 * (nibble >> 3) + 4 * (nibble >> 1 & 1) + 8 * (nibble & 1);
}

// What is constant along one output row. Stored for every row of every group.
struct alignas(8) RowInfo {
  float tensor_scale;  // 1 for MXFP4
  uint8_t top_scale;   // the largest scale byte among the row's nonzero blocks
  bool divides;        // weight = code * (scale / tensor_scale), else code * (scale * tensor_scale)

  TCGEN_SHARED_FN float multiplier() const { return divides ? 1.0f / tensor_scale : tensor_scale; }
};

}  // namespace tcgen
