// The rotary embedding with the cache write, and for decoding all of attention as well, in one kernel.
//
// Decoding: a CTA takes several query heads that share a key head, and its warps take turns at tiles of 16
// cached tokens. Tokens are mma.sync's 16-row operand and heads its 8 columns, so keys and values go from
// memory straight into fragments: the order of the dimensions is free, and so is chosen to suit 16-byte
// loads. The cache does not depend on the GEMM that is still making the query, so the first tiles are in
// registers when that ends. Only the tokens present are read. Many are split over CTAs, and the last of those
// to finish merges all in their order.
#include "fused/common.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kTileTokens = 16, kRotaryWarps = 8, kPrefetchedRounds = 3, kMaxSplits = 32;
// Up to this many tiles for each warp, one CTA is done sooner than several that have to meet in memory.
constexpr int kSoloRounds = 4;

// Of a decoding CTA, and also the most query heads that it takes. Where launches overlap it keeps to half of
// an SM's registers, so that it fits beside the GEMM before it.
TCGEN_SHARED_FN int step_warps(int head_dim) { return head_dim > 128 ? 4 : 8; }
TCGEN_SHARED_FN int step_registers(int head_dim) {
#if __CUDA_ARCH__ >= 900
  if (head_dim <= 128) return 136;
#endif
  return 255;
}

// A lane's share of one head: kOwn consecutive dimensions. Lanes past the head's end hold zeros.
template <int kDim>
struct alignas(padded_dim(kDim) / 16) Slice {
  static constexpr int kOwn = padded_dim(kDim) / 32, kPairs = kOwn / 2;
  uint32_t pairs[kPairs];

  static __device__ __forceinline__ Slice load(const void* heads, int64_t head, int lanes = kDim / kOwn) {
    if (threadIdx.x % 32 >= lanes) return {};
    return static_cast<const Slice*>(heads)[head * lanes + threadIdx.x % 32];
  }

  __device__ __forceinline__ void store(void* heads, int64_t head) const {
    if (threadIdx.x % 32 < kDim / kOwn)
      static_cast<Slice*>(heads)[head * (kDim / kOwn) + threadIdx.x % 32] = *this;
  }
};

template <Dtype kDtype, int kDim>
__device__ __forceinline__ float dot(const Slice<kDim>& a, const Slice<kDim>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < a.kPairs; ++i) sum = add_products<kDtype>(sum, a.pairs[i], b.pairs[i]);
  return warp_sum(sum);
}

// What a query or key goes through at one position.
template <Dtype kDtype, int kDim>
class Rotation {
  using Head = Slice<kDim>;

 public:
  __device__ __forceinline__ Rotation(const Heads& h, int position)
      : cos_(Head::load(h.cos, position, 2 * half(h))), sin_(Head::load(h.sin, position, 2 * half(h))) {
    if (h.q_norm) q_norm_ = Head::load(h.q_norm, 0), k_norm_ = Head::load(h.k_norm, 0);
  }

  __device__ __forceinline__ Head operator()(const Heads& h, Head head, bool is_query) const {
    if (h.q_norm) {
      const float inverse_rms = rsqrtf(dot<kDtype>(head, head) * (1.0f / kDim) + h.epsilon);
#pragma unroll
      for (int i = 0; i < Head::kPairs; ++i)
        head.pairs[i] = normalize_pair<kDtype>(head.pairs[i], inverse_rms,
                                               is_query ? q_norm_.pairs[i] : k_norm_.pairs[i], h.plus_one);
    }
    const int lane = threadIdx.x % 32, partner = lane < half(h) ? lane + half(h) : lane - half(h);
    const uint32_t signs = lane < half(h) ? 0x80008000 : 0;
#pragma unroll
    for (int i = 0; i < Head::kPairs; ++i) {
      const uint32_t opposite = __shfl_sync(~0u, head.pairs[i], partner) ^ signs;
      if (lane < 2 * half(h))
        head.pairs[i] = add_pairs<kDtype>(multiply_pairs(head.pairs[i], cos_.pairs[i], kDtype),
                                          multiply_pairs(opposite, sin_.pairs[i], kDtype));
    }
    return head;
  }

 private:
  // The lanes that hold the first half of the rotated dimensions.
  static __device__ __forceinline__ int half(const Heads& h) {
    return unsigned(h.rotary_dim) / (2 * Head::kOwn);
  }

  Head cos_, sin_, q_norm_{}, k_norm_{};
};

// A CTA takes one token.
template <Dtype kDtype, int kDim>
__global__ void __launch_bounds__(32 * kRotaryWarps)
    rotary_kernel(const bool, const Heads h, const int tokens) {
  using Head = Slice<kDim>;
  constexpr int kAtOnce = 6;
  enter_chain(false);
  const int sequence = blockIdx.x / tokens, position = blockIdx.x % tokens, count = h.heads + 2 * h.kv_heads;
  const int64_t row = int64_t(blockIdx.x) * count;
  const Rotation<kDtype, kDim> rotate(h, position);
  for (int first = threadIdx.x / 32; first < count; first += kAtOnce * kRotaryWarps) {
    Head held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      held[i] = Head::load(h.qkv, row + min(first + i * kRotaryWarps, count - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int head = first + i * kRotaryWarps, key = head - h.heads, value = key - h.kv_heads;
      if (head >= count) break;
      if (value < 0) held[i] = rotate(h, held[i], key < 0);
      if (key < 0) {
        held[i].store(h.qkv, row + head);
      } else {
        const int64_t cached = int64_t(sequence) * h.kv_heads + (value < 0 ? key : value);
        held[i].store(value < 0 ? h.keys : h.values, cached * h.capacity + position);
      }
    }
  }
}

// A softmax-weighted sum over some tokens, for one head. In memory: the sums, then `top` and `total`.
template <int kDim>
struct Partial {
  static constexpr int kFloats = partial_floats(kDim), kOwn = Slice<kDim>::kOwn;
  struct alignas(std::min(4 * kOwn, 16)) Sums {
    float of[kOwn];
  };

  Sums sums = {};
  float top = -INFINITY;  // the largest score, in units of log 2
  float total = 0;        // of the weights, which are relative to the top's

  __device__ __forceinline__ void store(float* record) const {
    reinterpret_cast<Sums*>(record)[threadIdx.x % 32] = sums;
    if (threadIdx.x % 32 == 0) *reinterpret_cast<float2*>(record + 32 * kOwn) = {top, total};
  }

  // Takes in up to 8 records. They, or this, hold at least one token.
  __device__ __forceinline__ void absorb(const float* records, int count) {
    Sums parts[8];
    float2 weights[8];
    float highest = top;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* record = records + min(i, count - 1) * kFloats;
      parts[i] = reinterpret_cast<const Sums*>(record)[threadIdx.x % 32];
      weights[i] = *reinterpret_cast<const float2*>(record + 32 * kOwn);
      highest = fmaxf(highest, weights[i].x);
    }
    const float kept = ptx::ex2(top - highest);
    top = highest, total *= kept;
#pragma unroll
    for (float& sum : sums.of) sum *= kept;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float factor = i < count ? ptx::ex2(weights[i].x - highest) : 0;
      total = fmaf(weights[i].y, factor, total);
#pragma unroll
      for (int j = 0; j < kOwn; ++j) sums.of[j] = fmaf(parts[i].of[j], factor, sums.of[j]);
    }
  }
};

// From products of queries and keys to scores in units of log 2. The host makes it, which saves registers.
struct Scoring {
  float scale;
  SoftCap cap;

  template <int kCount>
  __device__ __forceinline__ void operator()(float (&values)[kCount]) const {
#pragma unroll
    for (float& value : values) value *= scale;
    if (!cap) return;
#pragma unroll
    for (float& value : values) value = cap(value);
  }
};

// One warp's pass over its tiles. A lane (row, column) keeps the statistics of heads 2 * column and the next.
template <Dtype kDtype, int kDim>
class Sweep {
  static constexpr int kPadded = padded_dim(kDim);

 public:
  __device__ __forceinline__ Sweep(const uint16_t* keys, const uint16_t* values, int end)
      : keys_(keys), values_(values), end_(end) {}

  __device__ __forceinline__ void load_keys(int first) {
    const uint16_t* tile = keys_ + (unsigned(first + row()) * kDim + 8 * column());
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      k_[i % 2][i / 2] =
          ptx::ld_global_v4(tile + i % 2 * 8 * kDim + i / 2 * 32, first + row() + i % 2 * 8 < end_);
  }

  __device__ __forceinline__ void load_values(int first) {
    const uint16_t* tile = values_ + (unsigned(first + 2 * column()) * kDim + 8 * row());
#pragma unroll
    for (int i = 0; i < kPadded / 16; ++i) {
      const int token = i % 2 + i / 2 % 2 * 8;
      const bool in_head = i / 4 < kDim / 64 || 8 * row() < kDim % 64;
      v_[i % 4][i / 4] =
          ptx::ld_global_v4(tile + token * kDim + i / 4 * 64, in_head && first + 2 * column() + token < end_);
    }
  }

  // Takes in the loaded tile, and loads the one at `next`. `queries` is the address of this lane's first 16
  // bytes.
  __device__ __forceinline__ void add(int first, int next, uint32_t queries, const Scoring& score) {
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const uint4 q = ptx::ld_shared_v4(queries + 64 * i), low = k_[0][i], high = k_[1][i];
      ptx::mma_m16n8k16<kDtype>(even, {low.x, high.x, low.y, high.y}, q.x, q.y);
      ptx::mma_m16n8k16<kDtype>(odd, {low.z, high.z, low.w, high.w}, q.z, q.w);
    }
    if (next < end_) load_keys(next);
    float weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i] = even[i] + odd[i];
    score(weights);
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float low = first + row() < end_ ? weights[head] : -INFINITY;
      const float high = first + row() + 8 < end_ ? weights[2 + head] : -INFINITY;
      float top = fmaxf(top_[head], fmaxf(low, high));
#pragma unroll
      for (int step = 4; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
      const float kept = ptx::ex2(top_[head] - top);
      weights[head] = ptx::ex2(low - top), weights[2 + head] = ptx::ex2(high - top);
      top_[head] = top, total_[head] = fmaf(total_[head], kept, weights[head] + weights[2 + head]);
#pragma unroll
      for (float (&fragment)[4] : sums_) fragment[head] *= kept, fragment[2 + head] *= kept;
    }
    const uint32_t early = ptx::movmatrix_trans(narrow_pair(weights[0], weights[1], kDtype)),
                   late = ptx::movmatrix_trans(narrow_pair(weights[2], weights[3], kDtype));
#pragma unroll
    for (int i = 0; i < kPadded / 16; ++i) {
      const auto word = [&](int token) {
        const uint4& v = v_[token][i / 4];
        return i % 4 == 0 ? v.x : i % 4 == 1 ? v.y : i % 4 == 2 ? v.z : v.w;
      };
      const uint4 fragment{ptx::prmt(word(0), word(1), 0x5410), ptx::prmt(word(0), word(1), 0x7632),
                           ptx::prmt(word(2), word(3), 0x5410), ptx::prmt(word(2), word(3), 0x7632)};
      ptx::mma_m16n8k16<kDtype>(sums_[i], fragment, early, late);
    }
    if (next < end_) load_values(next);
  }

  // Writes a Partial for each of the first `heads` heads, `stride` floats apart.
  __device__ __forceinline__ void store(float* records, int stride, int heads) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
#pragma unroll
      for (int step = 4; step < 32; step *= 2) total_[head] += __shfl_xor_sync(~0u, total_[head], step);
    }
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      if (2 * column() + head >= heads) break;
      float* record = records + (2 * column() + head) * stride;
#pragma unroll
      for (int i = 0; i < kPadded / 16; i += 2) {
        *reinterpret_cast<float4*>(record + i / 4 * 64 + 8 * row() + i % 4 * 2) = {
            sums_[i][head], sums_[i][2 + head], sums_[i + 1][head], sums_[i + 1][2 + head]};
      }
      if (row() == 0) *reinterpret_cast<float2*>(record + kPadded) = {top_[head], total_[head]};
    }
  }

 private:
  static __device__ __forceinline__ int row() { return threadIdx.x % 32 / 4; }
  static __device__ __forceinline__ int column() { return threadIdx.x % 4; }

  const uint16_t *keys_, *values_;
  int end_;
  uint4 k_[2][kDim / 32], v_[4][kPadded / 64];
  float sums_[kPadded / 16][4] = {}, top_[2] = {-INFINITY, -INFINITY}, total_[2] = {};
};

// The padding keeps the heads' records, and their queries, in different banks.
TCGEN_SHARED_FN int head_floats(int head_dim) { return step_warps(head_dim) * partial_floats(head_dim) + 4; }
TCGEN_SHARED_FN int query_bytes(int head_dim) { return 2 * head_dim + 64; }

template <Dtype kDtype, int kDim>
__global__ void __maxnreg__(step_registers(kDim))
    attention_kernel(const bool early, const Step s, const Scoring score) {
  constexpr int kWarps = step_warps(kDim), kTileHeads = kWarps;
  using Head = Slice<kDim>;
  extern __shared__ __align__(16) uint8_t smem[];
  // What is not needed until the end waits here, since the sweep takes all registers.
  __shared__ Head new_value[32];
  __shared__ float own_scores[kTileHeads], sinks[kTileHeads];
  float* records = reinterpret_cast<float*>(smem + kTileHeads * query_bytes(kDim));
  enter_chain(early);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, part = blockIdx.z;
  const int group = s.heads / s.kv_heads, sequence = blockIdx.x / s.kv_heads,
            kv_head = blockIdx.x % s.kv_heads;
  const int first_head = kv_head * group + blockIdx.y * kTileHeads,
            heads = min(kTileHeads, group - int(blockIdx.y) * kTileHeads);

  const int position = min(max(s.positions[sequence], int64_t(0)), int64_t(s.capacity - 1));
  const int oldest = s.window ? max(0, position + 1 - s.window) : 0,
            tiles = ceil_div(position - oldest, kTileTokens);
  const int parts = tiles <= kSoloRounds * kWarps ? 1 : min(s.splits, ceil_div(tiles, kWarps));
  if (part >= parts) return;
  const Range own = share(tiles, part, parts);
  const int end = min(position, oldest + own.end * kTileTokens);
  const int64_t cache = int64_t(blockIdx.x) * s.capacity;
  const uint16_t *keys = static_cast<uint16_t*>(s.keys) + cache * kDim,
                 *values = static_cast<uint16_t*>(s.values) + cache * kDim;
  int first = oldest + (own.begin + warp) * kTileTokens;
  Sweep<kDtype, kDim> sweep(keys, values, end);
  sweep.load_keys(first), sweep.load_values(first);
  const Rotation<kDtype, kDim> rotate(s, position);
  // For a long context this would only hold up the GEMM: measured on an H100 at 8192 tokens.
  if (const int ahead = first + (lane / 2 + 1) * kWarps * kTileTokens;
      lane < 2 * kPrefetchedRounds && ahead < end && parts == 1)
    ptx::prefetch_l2((lane % 2 ? values : keys) + int64_t(ahead) * kDim,
                     min(kTileTokens, end - ahead) * kDim * 2);
  const int64_t row = int64_t(sequence) * (s.heads + 2 * s.kv_heads);
  if (warp < heads && lane == 0) sinks[warp] = sink_score<kDtype>(s, first_head + warp);

  // Each of the first warps sees to one head: its query, the new token, and in the end its output.
  ptx::griddepcontrol_wait();
  Head query{}, key{};
  if (warp < heads) {
    query = Head::load(s.qkv, row + first_head + warp);
    key = Head::load(s.qkv, row + s.heads + kv_head);
    const Head value = Head::load(s.qkv, row + s.heads + s.kv_heads + kv_head);
    if (warp == 0) value.store(new_value, 0);
    query = rotate(s, query, true), key = rotate(s, key, false);
    if (part == 0 && blockIdx.y == 0 && warp == 0)
      key.store(s.keys, cache + position), value.store(s.values, cache + position);
  }
  query.store(smem + warp * query_bytes(kDim), 0);
  __syncthreads();

  float own_score[] = {dot<kDtype>(query, key)};
  score(own_score);
  if (lane == 0) own_scores[warp] = own_score[0];
  const uint32_t queries =
      ptx::shared_address(smem) + lane / 4 % kTileHeads * query_bytes(kDim) + lane % 4 * 16;
#pragma unroll 1
  for (; first < end; first += kWarps * kTileTokens)
    sweep.add(first, first + kWarps * kTileTokens, queries, score);
  sweep.store(records + warp * partial_floats(kDim), head_floats(kDim), heads);
  __syncthreads();

  const int64_t head = int64_t(sequence) * s.heads + first_head + warp;
  Partial<kDim> result;
  if (warp < heads) {
    if (part == 0) {
      result.top = own_scores[warp], result.total = 1;
      const Head value = Head::load(new_value, 0);
#pragma unroll
      for (int i = 0; i < Head::kPairs; ++i) {
        const float2 pair = widen_pair(value.pairs[i], kDtype);
        result.sums.of[2 * i] = pair.x, result.sums.of[2 * i + 1] = pair.y;
      }
    }
    result.absorb(records + warp * head_floats(kDim), kWarps);
  }
  if (parts > 1) {
    float* saved = s.partials + head * s.splits * partial_floats(kDim);
    if (warp < heads) result.store(saved + part * partial_floats(kDim));
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      last = atomicInc(s.counters + head, parts - 1) == parts - 1;  // which also resets it
      __threadfence();
    }
    if (!__syncthreads_or(last) || warp >= heads) return;
    result = {};
#pragma unroll 2
    for (int i = 0; i < parts; i += 8) result.absorb(saved + i * partial_floats(kDim), parts - i);
  }
  if (warp >= heads) return;
  const float inverse = __fdividef(1, result.total + ptx::ex2(sinks[warp] - result.top));
  Head out;
#pragma unroll
  for (int i = 0; i < Head::kPairs; ++i)
    out.pairs[i] = narrow_pair(result.sums.of[2 * i] * inverse, result.sums.of[2 * i + 1] * inverse, kDtype);
  out.store(s.out, head);
}

int head_tiles(const Heads& heads) {
  return ceil_div(heads.heads / heads.kv_heads, step_warps(heads.head_dim));
}

}  // namespace

void run_rotary(const Card& card, const Heads& heads, int tokens, void* stream) {
  const Launch how{.grid = dim3(heads.batch * tokens), .threads = 32 * kRotaryWarps, .stream = stream};
  select_head(heads, [&](auto dtype, auto dim) {
    launch_chained<rotary_kernel<dtype(), dim()>>(card, how, heads.qkv, heads, tokens);
  });
}

int attention_splits(const Card& card, const Heads& heads, int window) {
  const int tiles = ceil_div(window ? std::min(window, heads.capacity) : heads.capacity, kTileTokens);
  const int room = card.sms / (heads.batch * heads.kv_heads * head_tiles(heads));
  const int rounds = ceil_div(tiles, step_warps(heads.head_dim));
  return rounds <= kSoloRounds ? 1 : std::max(1, std::min({room, kMaxSplits, rounds}));
}

void run_attention(const Card& card, const Step& step, void* stream) {
  const int warps = step_warps(step.head_dim), heads = std::min(warps, step.heads / step.kv_heads);
  const Launch how{.grid = dim3(step.batch * step.kv_heads, head_tiles(step), step.splits),
                   .threads = 32 * warps,
                   .smem_bytes = warps * query_bytes(step.head_dim) + heads * head_floats(step.head_dim) * 4,
                   .stream = stream};
  select_head(step, [&](auto dtype, auto dim) {
    launch_chained<attention_kernel<dtype(), dim()>>(
        card, how, step.qkv, step, Scoring{step.scale * kLog2e, SoftCap(step.softcap * kLog2e)});
  });
}

}  // namespace tcgen::cuda
