// The CPU matrix product, written once over an instruction set `Isa` (linear_portable.cpp is the model).
//
// A vector lane is a weight row, so activations are broadcast and nothing is summed across lanes. Lane l of
// a group's 32 holds row l / 4 + 8 (l % 4), which is the order of the scale slices: scales load as they lie,
// and codes need only a 4 x 4 transposition of words within 128 bits.
//
//   few rows   codes are decoded in registers and used at once; memory is read once, front to back
//   many rows  a strip of weights is decoded into the L1 cache, then an `Engine` multiplies many rows by it
//
// A code times its block scale is exact in fp32 and in bf16. Sums are fp32 and run along k in an order that
// no split between threads changes. The tensor scale and the bias come last.
#pragma once

#include "cpu/linear_targets.h"

namespace tcgen::cpu {
namespace {

constexpr int kChunkK = 2 * kChunkBytes;
constexpr int kCacheLine = 64;

template <class Vector>
TCGEN_CPU_FN Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
TCGEN_CPU_FN void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Reading a tiny float's bits as a normal number is right from `smallest_normal` up. Below it the value
// is 2 x - smallest_normal, and in both cases the lesser of the two. No fp32 subnormal slows this down.
template <class Isa>
TCGEN_CPU_FN typename Isa::Floats fix_subnormals(typename Isa::Floats x, float smallest_normal) {
  return Isa::min(x, Isa::fma(x, Isa::splat(2.0f), Isa::splat(-smallest_normal)));
}

// Byte `index` of each lane's four scales.
template <class Isa, Format kFormat>
TCGEN_CPU_FN typename Isa::Floats decode_scales(typename Isa::Words scales, int index) {
  using Floats = typename Isa::Floats;
  const auto byte = scales >> (8 * index) & 0xFF;
  if constexpr (kFormat == Format::kNvfp4) {
    return fix_subnormals<Isa>((Floats)((byte << 20) + (120 << 23)), 0x1p-6f);
  } else {
    return (Floats)(byte << 23 | ((typename Isa::Words)(byte == 0) & 1 << 22));
  }
}

// Gives `sink.block(k, codes, scale)` each 16 k, as two words a lane, of the first `k_elems` in a tile.
template <class Isa, Format kFormat, class Sink>
TCGEN_CPU_FN void walk_tile(const uint8_t* tile, int lane, int k_elems, Sink& sink) {
  using Words = typename Isa::Words;
  constexpr int kBlock = block_elems(kFormat);
  const int row = lane / 4;
  for (int chunk = 0; chunk < kTileK / kChunkK && chunk * kChunkK < k_elems; ++chunk) {
    const int block = chunk * kChunkK / kBlock;
    const Words scales = load<Words>(tile + scale_offset(row, block / 4 * 4)) >> (block % 4 * 8);
    Words rows[4], codes[4];
    TCGEN_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = Isa::load_chunks(tile + 8 * i * kRowBytes, row, chunk);
    Isa::transpose(rows, codes);
    sink.block(chunk * kChunkK, codes, decode_scales<Isa, kFormat>(scales, 0));
    sink.block(chunk * kChunkK + 16, codes + 2, decode_scales<Isa, kFormat>(scales, 16 / kBlock));
  }
}

// Asks for the part of a tile that falls to one vector of lanes. A prefetch past the end is harmless.
template <class Isa, Format kFormat>
TCGEN_CPU_FN void prefetch_share(uintptr_t tile, int lane) {
  constexpr int kShare = tile_bytes(kFormat) * Isa::kLanes / kGroupRows;
  TCGEN_UNROLL
  for (int at = 0; at < kShare; at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(tile + lane / Isa::kLanes * kShare + at));
  }
}

template <Format kFormat>
TCGEN_CPU_FN const uint8_t* tile_at(const Weights& weights, int group, int k) {
  return weights.tiles + (int64_t{group} * weights.k_tiles + k / kTileK) * tile_bytes(kFormat);
}

template <class Isa>
TCGEN_CPU_FN void widen_vector(const char* from, Dtype dtype, float* to) {
  if (dtype == Dtype::kFp32) {
    store(to, load<typename Isa::Floats>(from));
  } else if (dtype == Dtype::kFp16) {
    store(to, Isa::widen_fp16(load<typename Isa::Halves>(from)));
  } else {
    store(to, Isa::zero_extend(load<typename Isa::Halves>(from)) << 16);
  }
}

// Converts `count` values to fp32, and adds zeros up to a whole chunk.
template <class Isa>
void widen(const void* base, int64_t first, int count, Dtype dtype, float* to) {
  const int size = dtype_bytes(dtype), whole = count / kChunkK * kChunkK;
  const char* from = static_cast<const char*>(base) + first * size;
  for (int i = 0; i < whole; i += Isa::kLanes) widen_vector<Isa>(from + int64_t{i} * size, dtype, to + i);
  if (whole == count) return;
  char rest[kChunkK * sizeof(float)] = {};
  std::memcpy(rest, from + int64_t{whole} * size, (count - whole) * size);
  for (int i = 0; i < kChunkK; i += Isa::kLanes) widen_vector<Isa>(rest + i * size, dtype, to + whole + i);
}

template <class Isa>
TCGEN_CPU_FN void narrow_vector(typename Isa::Floats values, Dtype dtype, char* to) {
  using Words = typename Isa::Words;
  if (dtype == Dtype::kFp32) {
    store(to, values);
  } else if (dtype == Dtype::kFp16) {
    store(to, Isa::narrow_fp16(values));
  } else {
    const Words bits = (Words)values, is_nan = (Words)(values != values);
    const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) | is_nan;
    store(to, __builtin_convertvector(rounded >> 16, typename Isa::Halves));
  }
}

// Writes one group's outputs for `rows` rows, from `sums` of shape [rows][32 lanes].
template <class Isa>
void finish(const Problem& problem, int group, int first_row, int rows, const float* sums) {
  using Floats = typename Isa::Floats;
  const int n = problem.weights.n, first = group * kGroupRows, count = std::min(kGroupRows, n - first);
  const int size = dtype_bytes(problem.dtype);
  float multipliers[kGroupRows], bias[kGroupRows] = {};
  for (int i = 0; i < kGroupRows; ++i) multipliers[i] = problem.weights.rows[first + i].multiplier();
  if (problem.bias) widen<Isa>(problem.bias, first, count, problem.dtype, bias);

  for (int row = 0; row < rows; ++row, sums += kGroupRows) {
    Floats ordered[kGroupRows / Isa::kLanes];
    Isa::lanes_to_rows(sums, ordered);
    char* out = static_cast<char*>(problem.out) + (int64_t{first_row + row} * n + first) * size;
    char partial[kGroupRows * sizeof(float)];
    char* to = count == kGroupRows ? out : partial;
    TCGEN_UNROLL
    for (int i = 0; i < kGroupRows; i += Isa::kLanes) {
      const Floats y = ordered[i / Isa::kLanes] * load<Floats>(multipliers + i) + load<Floats>(bias + i);
      narrow_vector<Isa>(y, problem.dtype, to + i * size);
    }
    if (to == partial) std::memcpy(out, partial, count * size);
  }
}

template <class Isa, int kRows>
struct DotProducts {
  using Floats = typename Isa::Floats;
  const float* x;  // [kRows][kTileK]
  Floats sums[kRows];

  TCGEN_CPU_FN void block(int k, const typename Isa::Words* codes, Floats scale) {
    // Several short sums hide the latency of a multiply-add.
    constexpr int kChains = kRows <= 3 ? 2 : 1;
    Floats partial[kRows][kChains];
    TCGEN_UNROLL
    for (int word = 0; word < 2; ++word) {
      Floats values[8];
      Isa::decode(codes[word], values);
      TCGEN_UNROLL
      for (int i = 0; i < 8; ++i) {
        TCGEN_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats input = Isa::splat(x[row * kTileK + k + k_of_nibble(8 * word + i)]);
          Floats& sum = partial[row][i % kChains];
          sum = word == 0 && i < kChains ? values[i] * input : Isa::fma(values[i], input, sum);
        }
      }
    }
    TCGEN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Floats* sum = partial[row];
      if constexpr (kChains == 2) sum[0] += sum[1];
      sums[row] = Isa::fma(sum[0], scale, sums[row]);
    }
  }
};

template <class Isa, Format kFormat, int kRows>
void few_rows(const Problem& problem, int first_group, int end_group) {
  if constexpr (kRows > 1) {
    if (problem.m < kRows) return few_rows<Isa, kFormat, kRows - 1>(problem, first_group, end_group);
  }
  constexpr int kPrefetchTiles = 2;
  float* x = scratch(size_t{kRows} * round_up(problem.k, kTileK));
  for (int k = 0; k < problem.k; k += kTileK) {
    for (int row = 0; row < kRows; ++row) {
      widen<Isa>(problem.x, row * problem.x_stride + k, std::min(kTileK, problem.k - k), problem.dtype,
                 x + int64_t{k} * kRows + row * kTileK);
    }
  }
  for (int group = first_group; group < end_group; ++group) {
    alignas(kCacheLine) float sums[kRows * kGroupRows] = {};
    for (int k = 0; k < problem.k; k += kTileK) {
      const uint8_t* tile = tile_at<kFormat>(problem.weights, group, k);
      for (int lane = 0; lane < kGroupRows; lane += Isa::kLanes) {
        prefetch_share<Isa, kFormat>(uintptr_t(tile) + kPrefetchTiles * tile_bytes(kFormat), lane);
        DotProducts<Isa, kRows> dots{x + int64_t{k} * kRows, {}};
        walk_tile<Isa, kFormat>(tile, lane, problem.k - k, dots);
        for (int row = 0; row < kRows; ++row) {
          float* sum = sums + row * kGroupRows + lane;
          store(sum, load<typename Isa::Floats>(sum) + dots.sums[row]);
        }
      }
    }
    finish<Isa>(problem, group, 0, kRows, sums);
  }
}

// The many-row operands are 32-bit cells, each one fp32 value or two bf16 neighbours in k.
constexpr int kDepth = 256;                // cells along k in one pass
constexpr int kInputStride = kDepth + 16;  // not a power of two, so that rows fall in different cache sets
constexpr int kGroupsPerPass = 8;

// Fills one vector's columns of a strip, whose shape is [cell][2 vectors].
template <class Isa, int kPerCell>
struct StripWriter {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  float* strip;

  TCGEN_CPU_FN void block(int k, const Words* codes, Floats scale) {
    TCGEN_UNROLL
    for (int word = 0; word < 2; ++word) {
      Floats values[8];
      Isa::decode(codes[word], values);
      TCGEN_UNROLL
      for (int i = 0; i < 8 / kPerCell; ++i) {
        Words cell = (Words)(values[i] * scale);
        if constexpr (kPerCell == 2) cell = cell >> 16 | (Words)(values[i + 4] * scale);
        store(strip + (k / kPerCell + k_of_nibble(8 * word + i) / kPerCell) * 2 * Isa::kLanes, cell);
      }
    }
  }
};

template <class Isa>
struct Fp32Cells {
  static constexpr int kPerCell = 1;
  static TCGEN_CPU_FN typename Isa::Floats dot(const float* x, typename Isa::Floats w,
                                               typename Isa::Floats sum) {
    return Isa::fma(Isa::splat(*x), w, sum);
  }
};

// Multiplies in vector registers, `Isa::kTileRows` rows by two vectors at a time.
template <class Isa, class Cells = Fp32Cells<Isa>>
struct VectorEngine {
  using Floats = typename Isa::Floats;
  static constexpr int kPerCell = Cells::kPerCell;
  static constexpr int kMaxRows = 192;  // their inputs and sums fill 400 KB of the L2 cache
  static constexpr int kRowMultiple = 1;

  // Inlined into the decoding loop, it would spill its sums.
  template <int kRows>
  __attribute__((noinline)) static void multiply_tile(const float* x, int rows, const float* strip, int cells,
                                                      float* sums) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return multiply_tile<kRows - 1>(x, rows, strip, cells, sums);
    }
    Floats left[kRows] = {}, right[kRows] = {};
    for (int cell = 0; cell < cells; ++cell, strip += 2 * Isa::kLanes) {
      const Floats w_left = load<Floats>(strip), w_right = load<Floats>(strip + Isa::kLanes);
      TCGEN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        left[row] = Cells::dot(x + row * kInputStride + cell, w_left, left[row]);
        right[row] = Cells::dot(x + row * kInputStride + cell, w_right, right[row]);
      }
    }
    TCGEN_UNROLL
    for (int row = 0; row < kRows; ++row, sums += kGroupRows) {
      store(sums, load<Floats>(sums) + left[row]);
      store(sums + Isa::kLanes, load<Floats>(sums + Isa::kLanes) + right[row]);
    }
  }

  // sums[row][lane] += x[row][cell] . strip[cell][lane]
  void multiply(const float* x, int rows, const float* strip, int cells, float* sums) const {
    // Even shares, since a short last tile would wait on latency.
    for (int tiles = ceil_div(rows, Isa::kTileRows), row = 0; tiles > 0; --tiles) {
      const int share = ceil_div(rows - row, tiles);
      multiply_tile<Isa::kTileRows>(x + row * kInputStride, share, strip, cells, sums + row * kGroupRows);
      row += share;
    }
  }
};

template <class Isa, int kPerCell>
void stage_inputs(const Problem& problem, int first_row, int rows, int k, int k_elems, float* x) {
  for (int row = 0; row < rows; ++row, x += kInputStride) {
    const int64_t first = (first_row + row) * problem.x_stride + k;
    if constexpr (kPerCell == 1) {
      widen<Isa>(problem.x, first, k_elems, problem.dtype, x);
    } else {
      std::memset(x + (round_up(k_elems, kChunkK) - kChunkK) / 2, 0, kChunkK * 2);
      std::memcpy(x, static_cast<const uint16_t*>(problem.x) + first, k_elems * 2);
    }
  }
}

template <class Isa, class Engine, Format kFormat>
void multiply_block(const Problem& problem, int first_row, int rows, int first_group, int groups) {
  constexpr int kStripLanes = 2 * Isa::kLanes, kPassK = kDepth * Engine::kPerCell;
  const int padded_rows = round_up(rows, Engine::kRowMultiple), group_sums = padded_rows * kGroupRows;
  float* strip = scratch(kDepth * kStripLanes + padded_rows * kInputStride + groups * group_sums);
  float* x = strip + kDepth * kStripLanes;
  float* sums = x + padded_rows * kInputStride;
  std::fill(x + rows * kInputStride, sums + groups * group_sums, 0.0f);

  const Engine engine;
  for (int k = 0; k < problem.k; k += kPassK) {
    const int k_elems = std::min(kPassK, problem.k - k);
    stage_inputs<Isa, Engine::kPerCell>(problem, first_row, rows, k, k_elems, x);
    for (int group = 0; group < groups; ++group) {
      const uintptr_t next =
          uintptr_t(group + 1 < groups ? tile_at<kFormat>(problem.weights, first_group + group + 1, k)
                                       : tile_at<kFormat>(problem.weights, first_group, k + k_elems));
      for (int strip_lane = 0; strip_lane < kGroupRows; strip_lane += kStripLanes) {
        for (int at = 0; at < k_elems; at += kTileK) {
          const uint8_t* tile = tile_at<kFormat>(problem.weights, first_group + group, k + at);
          for (int lane = 0; lane < kStripLanes; lane += Isa::kLanes) {
            prefetch_share<Isa, kFormat>(next + at / kTileK * tile_bytes(kFormat), strip_lane + lane);
            StripWriter<Isa, Engine::kPerCell> writer{strip + at / Engine::kPerCell * kStripLanes + lane};
            walk_tile<Isa, kFormat>(tile, strip_lane + lane, k_elems - at, writer);
          }
        }
        engine.multiply(x, rows, strip, round_up(k_elems, kChunkK) / Engine::kPerCell,
                        sums + group * group_sums + strip_lane);
      }
    }
  }
  for (int group = 0; group < groups; ++group) {
    finish<Isa>(problem, first_group + group, first_row, rows, sums + group * group_sums);
  }
}

// One thread's share. A unit of work is one block of rows times one group.
template <class Isa, class Engine, Format kFormat>
void many_rows(const Problem& problem, int block_rows, int64_t begin, int64_t end) {
  const int groups = problem.weights.groups();
  while (begin < end) {
    const int row = begin / groups * block_rows, group = begin % groups;
    const int left = std::min<int64_t>(end - begin, groups - group);
    const int count = ceil_div(left, ceil_div(left, kGroupsPerPass));
    multiply_block<Isa, Engine, kFormat>(problem, row, std::min(block_rows, problem.m - row), group, count);
    begin += count;
  }
}

template <class Isa, class Engine>
void run_many_rows(const Problem& problem, ParallelFor parallel_for) {
  const int blocks = ceil_div(problem.m, Engine::kMaxRows);
  const int block_rows = round_up(ceil_div(problem.m, blocks), Engine::kRowMultiple);
  const auto kernel = problem.weights.format == Format::kNvfp4 ? many_rows<Isa, Engine, Format::kNvfp4>
                                                               : many_rows<Isa, Engine, Format::kMxfp4>;
  parallel_for(int64_t{ceil_div(problem.m, block_rows)} * problem.weights.groups(),
               [&](int64_t begin, int64_t end) { kernel(problem, block_rows, begin, end); });
}

template <class Isa>
void run(const Problem& problem, ParallelFor parallel_for) {
  if (problem.m > Isa::kFewRows) return run_many_rows<Isa, VectorEngine<Isa>>(problem, parallel_for);
  const auto kernel = problem.weights.format == Format::kNvfp4 ? few_rows<Isa, Format::kNvfp4, Isa::kFewRows>
                                                               : few_rows<Isa, Format::kMxfp4, Isa::kFewRows>;
  parallel_for(problem.weights.groups(), [&](int64_t begin, int64_t end) { kernel(problem, begin, end); });
}

}  // namespace
}  // namespace tcgen::cpu
