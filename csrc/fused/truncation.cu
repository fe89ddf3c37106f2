// Top-k and top-p without a sort. A CTA takes one row.
//
// Both ask for the rank at which a sum, taken from the best token down, reaches a goal: a count in the one
// case and a probability in the other. A radix search answers that, with integer sums, so the result repeats
// bit for bit.
//
// The k-th best of a sample is no better than the k-th best of the row. So one pass over the row leaves a
// few hundred candidates in shared memory, and the searches run there. Candidates that are too many for that,
// as without top-k, are read from the row in every round.
#include <cfloat>

#include "common/launch.cuh"
#include "fused/truncation.h"

namespace tcgen::cuda {
namespace {

constexpr int kThreads = 1024, kLoadsAtOnce = 16, kMaxListed = 3072;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kRankBits = 32 + kTokenBits;
static_assert(kBins == 2 * kThreads && kRankBits % kDigitBits == 0);
// The best token's probability. A whole row's stays within 64 bits.
constexpr float kUnit = uint64_t(1) << (63 - kTokenBits);

// Orders tokens by their score, with nan on top, and equal ones by their number.
using Rank = uint64_t;

__device__ __forceinline__ Rank rank_of(float score, int token) {
  const uint32_t bits = __float_as_uint(__fadd_rn(score, 0));  // leaves one zero and one nan
  return Rank(bits ^ (bits >> 31 ? ~0u : 1u << 31)) << kTokenBits | token;
}

__device__ __forceinline__ float score_of(Rank rank) {
  const uint32_t key = rank >> kTokenBits;
  return __uint_as_float(key ^ (key >> 31 ? 1u << 31 : ~0u));
}

__device__ __forceinline__ int token_of(Rank rank) { return rank % (1 << kTokenBits); }

__device__ __forceinline__ uint64_t warp_prefix_sum(uint64_t value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const uint64_t earlier = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += earlier;
  }
  return value;
}

// Lives in shared memory. Its bins are empty between two rounds.
class Search {
 public:
  __device__ __forceinline__ void clear() { bins_[2 * threadIdx.x] = bins_[2 * threadIdx.x + 1] = 0; }

  // The leading `bits` of the rank at which the weights reach goal_of(their total), or 0 if they never do.
  template <class ForEach, class Weigh, class GoalOf>
  __device__ __forceinline__ Rank find(int bits, ForEach for_each, Weigh weigh, GoalOf goal_of) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Rank found = 0;
    uint64_t goal = 0;
#pragma unroll 1
    for (int known = 0; known < bits; known += kDigitBits) {
      const int shift = kRankBits - known - kDigitBits;
      for_each([&](Rank rank) {
        if (const Rank digit = (rank ^ found) >> shift; digit < kBins) add(kBins - 1 - digit, weigh(rank));
      });
      __syncthreads();
      const uint64_t first = bins_[2 * threadIdx.x], both = first + bins_[2 * threadIdx.x + 1];
      clear();
      const uint64_t in_warp = warp_prefix_sum(both);
      if (lane == 31) warp_totals_[warp] = in_warp;
      __syncthreads();
      const uint64_t warps = warp_prefix_sum(warp_totals_[lane]), total = __shfl_sync(~0u, warps, 31);
      const uint64_t above = __shfl_sync(~0u, warps - warp_totals_[lane], warp) + in_warp - both;
      if (known == 0) goal = goal_of(total);
      if (above < goal && goal <= above + both) {
        const bool second = above + first < goal;
        digit_ = kBins - 1 - 2 * threadIdx.x - second, goal_left_ = goal - above - second * first;
      }
      __syncthreads();
      if (goal > total) return 0;
      found |= Rank(digit_) << shift, goal = goal_left_;
    }
    return found >> (kRankBits - bits) << (kRankBits - bits);
  }

 private:
  // Shared memory adds only 32 bits at once. For 64 the compiler loops over a compare-and-swap.
  __device__ __forceinline__ void add(int bin, uint64_t weight) {
    uint32_t* halves = reinterpret_cast<uint32_t*>(bins_ + bin);
    const uint32_t low = weight, high = (weight >> 32) + (atomicAdd(halves, low) > ~low);
    if (high) atomicAdd(halves + 1, high);
  }

  alignas(16) uint64_t bins_[kBins];  // the highest digit comes first
  uint64_t warp_totals_[32], goal_left_;
  int digit_;
};

// Calls use(rank) for this thread's tokens below `end` that score at least `least`, or nan.
template <class Use>
__device__ __forceinline__ void for_each_in_row(const float* row, int end, float least, Use use) {
#pragma unroll 1
  for (int first = threadIdx.x; first < end; first += kLoadsAtOnce * kThreads) {
    float scores[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i)
      scores[i] = first + i * kThreads < end ? __ldg(row + first + i * kThreads) : -INFINITY;
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (!(scores[i] < least)) use(rank_of(scores[i], first + i * kThreads));
    }
  }
}

__global__ void __launch_bounds__(kThreads) truncation_kernel(const Truncation t) {
  __shared__ Search search;
  __shared__ Rank listed[kMaxListed];
  __shared__ uint32_t count, best_key;
  const float* row = t.scores + int64_t(blockIdx.x) * t.width;
  float* out = t.out + int64_t(blockIdx.x) * t.width;
  search.clear();
  if (threadIdx.x == 0) count = best_key = 0;
  __syncthreads();

  const auto find_kth = [&](int bits, auto for_each) {
    return search.find(bits, for_each, [](Rank) { return 1; }, [&](uint64_t) { return t.top_k; });
  };
  // Minus infinity is what the output holds anyway.
  float least = -FLT_MAX;
  if (t.top_k) {
    Rank own = 0;
    for_each_in_row(row, min(t.width, kLoadsAtOnce * kThreads), least, [&](Rank r) { own = max(own, r); });
    // Rank 0 reads as nan, which fmaxf passes over.
    least = fmaxf(least, score_of(find_kth(2 * kDigitBits, [&](auto use) { use(own); })));
  }

  for (int token = threadIdx.x; token < t.width; token += kThreads) out[token] = -INFINITY;
  Rank own_best = 0;
  for_each_in_row(row, t.width, least, [&](Rank rank) {
    own_best = max(own_best, rank);
    if (const uint32_t place = atomicAdd(&count, 1); place < kMaxListed) listed[place] = rank;
  });
  if (own_best) atomicMax(&best_key, own_best >> kTokenBits);
  __syncthreads();

  Rank cut = 0;
  const auto for_each_kept = [&](auto use) {
    const auto if_kept = [&](Rank rank) {
      if (rank >= cut) use(rank);
    };
    if (count > kMaxListed) return for_each_in_row(row, t.width, fmaxf(least, score_of(cut)), if_kept);
    for (int i = threadIdx.x; i < count; i += kThreads) if_kept(listed[i]);
  };
  if (t.top_k) cut = find_kth(32, for_each_kept);
  if (t.top_p < 1) {
    const float best = score_of(Rank(best_key) << kTokenBits);
    const auto probability = [&](Rank r) {
      return __float2ull_rn(kUnit * fminf(expf(score_of(r) - best), 1));
    };
    const auto share = [&](uint64_t total) {
      return max(min(uint64_t(__double2ull_ru(t.top_p * total)), total), 1ul);
    };
    cut = search.find(kRankBits, for_each_kept, probability, share);
  }
  for_each_kept([&](Rank rank) { out[token_of(rank)] = score_of(rank); });
}

}  // namespace

void truncate(const Truncation& truncation, void* stream) {
  launch<truncation_kernel>({.grid = dim3(truncation.rows), .threads = kThreads, .stream = stream},
                            truncation);
}

}  // namespace tcgen::cuda
