#include <algorithm>

#include "fused/common.cuh"
#include "fused/routing.h"

namespace tcgen::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kCombineThreads = 128;

// A CTA serves one expert, and each of its warps one stretch of the pairs. Counting tells a warp where its
// pairs of that expert begin, so the CTAs need nothing from each other.
__global__ void __launch_bounds__(kMaxThreads) route_kernel(const Routing r) {
  __shared__ int2 counts[kMaxThreads / 32];
  const int expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const int stretch = round_up(ceil_div(r.pairs, warps), 32), end = min(r.pairs, (warp + 1) * stretch);
  const auto expert_of = [&](int pair) {
    return pair < end ? int(std::clamp<int64_t>(r.chosen[pair], 0, r.experts - 1)) : r.experts;
  };
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  int below = 0, own = 0;
#pragma unroll 8
  for (int pair = warp * stretch + lane; pair < end; pair += 32)
    below += expert_of(pair) < expert, own += expert_of(pair) == expert;
  counts[warp] = {warp_sum(below), warp_sum(own)};
  __syncthreads();
  const int2 count = lane < warps ? counts[lane] : int2{};
  int place = warp_sum(count.x + (lane < warp ? count.y : 0));
  if (threadIdx.x == 0) r.offsets[expert] = place;
  if (threadIdx.x == 0 && expert == 0) r.offsets[r.experts] = r.pairs;

#pragma unroll 4
  for (int first = warp * stretch; first < end; first += 32) {
    const int pair = first + lane;
    const bool mine = expert_of(pair) == expert;
    const unsigned lanes = __ballot_sync(~0u, mine);
    if (mine) {
      const int row = place + __popc(lanes & ((1u << lane) - 1));
      r.places[pair] = row, r.tokens[row] = pair / r.top_k;
    }
    place += __popc(lanes);
  }
}

// A thread sums 8 outputs of one token.
__global__ void __launch_bounds__(kCombineThreads) combine_kernel(const bool early, const Combining c) {
  const int token = blockIdx.x, column = 8 * (blockIdx.y * kCombineThreads + threadIdx.x);
  enter_chain(early);
  if (column >= c.width) return;
  float sums[8] = {};
  // Eight choices at a time, so that their loads overlap.
  for (int first = 0; first < c.top_k; first += 8) {
    float weights[8];
    uint4 rows[8];
    int places[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int pair = token * c.top_k + min(first + j, c.top_k - 1);
      weights[j] = load_as_float(c.weights, c.weight_dtype, pair);
      places[j] = min(max(c.places[pair], 0), c.tokens * c.top_k - 1);
    }
    ptx::griddepcontrol_wait();
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      rows[j] = ptx::ld_global_v4(
          static_cast<const uint16_t*>(c.rows) + int64_t(places[j]) * c.width + column, first + j < c.top_k);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t words[4] = {rows[j].x, rows[j].y, rows[j].z, rows[j].w};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[i] = fmaf(weights[j], widen(words[i / 2] >> i % 2 * 16, c.dtype), sums[i]);
    }
  }
  *reinterpret_cast<uint4*>(static_cast<uint16_t*>(c.out) + int64_t(token) * c.width + column) = {
      narrow_pair(sums[0], sums[1], c.dtype), narrow_pair(sums[2], sums[3], c.dtype),
      narrow_pair(sums[4], sums[5], c.dtype), narrow_pair(sums[6], sums[7], c.dtype)};
}

}  // namespace

void route(const Routing& routing, bool overlap, void* stream) {
  const int threads = std::clamp(round_up(routing.pairs / 2, 32), 32, kMaxThreads);
  launch<route_kernel>(
      {.grid = dim3(routing.experts), .threads = threads, .overlap = overlap, .stream = stream}, routing);
}

void combine(const Card& card, const Combining& combining, void* stream) {
  const dim3 grid(combining.tokens, ceil_div(combining.width, 8 * kCombineThreads));
  launch_chained<combine_kernel>(card, {.grid = grid, .threads = kCombineThreads, .stream = stream},
                                 combining.rows, combining);
}

}  // namespace tcgen::cuda
