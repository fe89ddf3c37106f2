// Splitting K through global memory: CTAs leave fp32 sums in scratch memory, and a second kernel adds them up
// in a fixed order. It costs more than a cluster's exchange, but any card can do it, on all of its SMs.
#pragma once

#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "gemm/kernels.h"
#include "gemm/sizes.h"

namespace tcgen::cuda {

// Tiles `first_tile` ... `first_tile + tiles - 1` are each cut into `count` parts.
struct Parts {
  float4* sums;
  int first_tile, tiles;
  Divisor count;
  int strips, blocks;  // of a tile: 16 rows and 8 tokens each

  // This lane's place in one fragment. `slot` is part * tiles + tile - first_tile.
  __device__ __forceinline__ float4* at(int slot, int block, int strip) const {
    return sums + ((int64_t(slot) * blocks + block) * strips + strip) * 32 + threadIdx.x % 32;
  }
};

inline Parts make_parts(const Call& call, int first_tile, int tiles) {
  const Plan& plan = call.plan;
  const int64_t bytes = parts_bytes(tiles, plan.k_parts, plan.rows, plan.tokens);
  auto* sums = reinterpret_cast<float4*>(static_cast<uint8_t*>(call.scratch) + plan.scratch_bytes - bytes);
  return {sums, first_tile, tiles, plan.k_parts, plan.rows / 16, plan.tokens / 8};
}

inline constexpr int kAddingWarps = 16;

// A warp finishes 32 rows of 8 tokens at a time.
template <class Decoder>
static __global__ void __launch_bounds__(32 * kAddingWarps)
    add_parts_kernel(const __grid_constant__ Problem problem, const Parts parts, const TileOrder order,
                     const float* input_scales) {
  const int groups = parts.strips / 2, tokens = 8 * parts.blocks;
#pragma unroll 1
  for (unsigned item = blockIdx.x * kAddingWarps + threadIdx.x / 32;
       item < parts.tiles * parts.blocks * groups; item += gridDim.x * kAddingWarps) {
    const int group = item % groups, block = item / groups % parts.blocks,
              tile = item / groups / parts.blocks;
    const TileIndex index = order[parts.first_tile + tile];
    const int first_row = (index.row * groups + group) * kGroupRows,
              first_token = index.token * tokens + 8 * block;
    if (first_token >= problem.m) continue;
    // The GEMM released this kernel only once all before it had ended.
    const RowTerms terms = PendingRow(problem, 0, stored_row(problem, first_row + threadIdx.x % 32))
                               .terms<Decoder>(problem.dtype);
    const Output<2> output(problem, {first_token, problem.m}, first_row, terms, problem.dtype);
    const float2 scales = input_scales ? fragment_scales(input_scales + first_token, 0) : float2{1, 1};
    ptx::griddepcontrol_wait();
    ptx::griddepcontrol_launch_dependents();

    float totals[2][4] = {};
#pragma unroll 1
    for (int first = 0; first < parts.count; first += 4) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int part = first + i / 2;
        add_bits(totals[i % 2],
                 ptx::ld_global_v4(parts.at(part * parts.tiles + tile, block, 2 * group + i % 2),
                                   part < parts.count));
      }
    }
    output.write([&](auto store) { store(0, totals, scales); });
  }
  ptx::griddepcontrol_wait();
}

template <class Decoder>
static void add_parts(const Call& call, const Parts& parts, const TileOrder& order,
                      const float* input_scales) {
  const int ctas = ceil_div(parts.tiles * parts.blocks * parts.strips / 2, kAddingWarps);
  // CTAs that start early would crowd onto the first SMs to fall free, so each then claims one for itself.
  const bool alone = call.overlap();
  launch<add_parts_kernel<Decoder>>({.grid = dim3(alone ? std::min(ctas, call.card.sms) : ctas),
                                     .threads = 32 * kAddingWarps,
                                     .smem_bytes = alone ? half_of_smem(call.card.smem_bytes) + 1024 : 0,
                                     .overlap = call.overlap(),
                                     .stream = call.stream},
                                    call.problem, parts, order, input_scales);
}

}  // namespace tcgen::cuda
