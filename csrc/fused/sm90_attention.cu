// Hopper's causal attention over a prompt whose queries are rotated and whose keys and values are cached.
//
// torch's FlashAttention does not use wgmma, and its cuDNN attention stalls to make a plan for each new
// length.
//
// A CTA takes 128 queries of one head, shared out between two consumer warpgroups, and walks tiles of
// cached tokens from the diagonal backwards. One thread of a third warpgroup loads them into a ring of
// keys and a ring of values. The softmax of a tile runs while the tensor cores add up the values of the one
// before.
//   full   the producer's expect_tx and bytes
//   empty  the eight consumer warps
#include "common/ring.cuh"
#include "common/tensor_map.cuh"
#include "fused/common.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kQueries = 128, kConsumerWarps = 8, kThreads = 384;

struct Params {
  CUtensorMap queries, keys, values;
  Heads heads;
  Prompt prompt;
  SoftCap cap;  // of the scores before they are scaled
};

// The sums of a large head take so many registers that its queries stay in shared memory.
TCGEN_SHARED_FN bool is_large(int head_dim) { return head_dim > 128; }
TCGEN_SHARED_FN int tile_tokens(int head_dim) { return is_large(head_dim) ? 64 : 128; }

// The CTA's queries begin at `start`, and its tiles run from `last` down to `first`. The longest walks are
// launched first.
struct Work {
  int sequence, head, start, first, last;

  __device__ Work(const Params& p, int tile) {
    const int rows = p.heads.batch * p.heads.heads, row = blockIdx.x % rows;
    sequence = row / p.heads.heads, head = row % p.heads.heads;
    start = (gridDim.x - 1 - blockIdx.x) / rows * kQueries;
    last = (start + kQueries - 1) / tile;
    first = max(0, start + 1 - p.prompt.window) / tile;
  }
};

// A tile lies as panels of 64 dimensions: [token][128 bytes], swizzled.
template <int kDim, int kTokens, int kStages>
struct Tiles : Ring {
  static constexpr int kPanels = padded_dim(kDim) / 64, kPanelBytes = kTokens * 128,
                       kBytes = kPanels * kPanelBytes;
  static constexpr int kAllBytes = kStages * kBytes, kBarrierBytes = kStages * kBytesPerStage;
  uint32_t base;

  __device__ Tiles(uint32_t base, uint32_t barriers) : Ring(barriers, kStages), base(base) {}

  __device__ uint32_t address() const { return base + stage() * kBytes; }

  // Of 16 dimensions of the tokens from `address` on.
  static __device__ uint64_t descriptor(uint32_t address, int step) {
    return ptx::wgmma_descriptor(ptx::wgmma_start(address) + step / 4 * (kPanelBytes >> 4) + step % 4 * 2);
  }

  __device__ void init(int stage) const {
    if (stage < kStages) init_stage(stage, 1, kConsumerWarps);
  }

  __device__ void load(const CUtensorMap& map, int column, int token, int matrix) {
    wait_empty();
    ptx::mbarrier_arrive_expect_tx(full_barrier(), kBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      ptx::tma_load_3d(address() + panel * kPanelBytes, &map, column + 64 * panel, token, matrix,
                       full_barrier());
    advance();
  }

  __device__ void release() {
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(empty_barrier());
    advance();
  }
};

template <int kDim>
struct Shared {
  using Cached = Tiles<kDim, tile_tokens(kDim), is_large(kDim) ? 2 : 3>;
  using Queries = Tiles<kDim, kQueries, is_large(kDim)>;
  static constexpr int kBarriers = 2 * Cached::kAllBytes + Queries::kAllBytes;
  static constexpr int kBytes = kBarriers + 2 * Cached::kBarrierBytes + Queries::kBarrierBytes;
  Cached keys, values;
  Queries queries;

  __device__ explicit Shared(uint32_t smem)
      : keys(smem, smem + kBarriers),
        values(smem + Cached::kAllBytes, smem + kBarriers + Cached::kBarrierBytes),
        queries(smem + 2 * Cached::kAllBytes, smem + kBarriers + 2 * Cached::kBarrierBytes) {}
};

// The running softmax of a lane's two queries, which are 8 apart.
template <int kTile>
struct Softmax {
  // Finite, because a query may see nothing in its first tile.
  float top[2] = {-0x1p100f, -0x1p100f}, total[2] = {}, kept[2];

  // Turns scores into weights. `age` is how far the lane's first key lies behind its first query.
  __device__ __forceinline__ void add(float (&scores)[kTile / 8][4], bool masked, int age, const Params& p) {
    const Prompt& prompt = p.prompt;
    if (p.cap) {
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i) scores[i / 4][i % 4] = p.cap(scores[i / 4][i % 4]);
    }
    if (masked) {
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i) {
        if (unsigned(age + i / 2 % 2 * 8 - i / 4 * 8 - i % 2) >= prompt.window)
          scores[i / 4][i % 4] = -INFINITY;
      }
    }
    const float scale = prompt.scale * kLog2e;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float highest = top[row];
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) highest = fmaxf(highest, scores[i / 2][2 * row + i % 2]);
#pragma unroll
      for (int step = 1; step < 4; step *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, step));
      kept[row] = ptx::ex2((top[row] - highest) * scale);
      top[row] = highest, total[row] *= kept[row];
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) {
        float& score = scores[i / 2][2 * row + i % 2];
        total[row] += score = ptx::ex2(fmaf(score, scale, -highest * scale));
      }
    }
  }
};

template <Dtype kDtype, int kDim>
__device__ __forceinline__ void consume(const Params& p, const Work& work, Shared<kDim> shared, int warp) {
  constexpr int kTile = tile_tokens(kDim), kPadded = padded_dim(kDim);
  auto &keys = shared.keys, &values = shared.values;
  constexpr auto kOperand = kDtype == Dtype::kBf16 ? ptx::Operand::kBf16 : ptx::Operand::kFp16;
  const Heads& h = p.heads;
  const int column = threadIdx.x % 4, query = work.start + 16 * warp + threadIdx.x % 32 / 4;
  const auto token = [&](int row) {
    return int64_t(work.sequence) * p.prompt.tokens + min(query + 8 * row, p.prompt.tokens - 1);
  };
  const auto query_pairs = [&](int row) {
    return static_cast<const uint32_t*>(h.qkv) +
           (token(row) * (h.heads + 2 * h.kv_heads) + work.head) * (kDim / 2) + column;
  };
  const uint32_t *low = query_pairs(0), *high = query_pairs(1);
  uint4 queries[kDim / 16], weights[kTile / 16];
  if constexpr (is_large(kDim)) {
    shared.queries.wait_full();
  } else {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      queries[i] = {low[8 * i], high[8 * i], low[8 * i + 4], high[8 * i + 4]};
  }
  float scores[kTile / 8][4], sums[kPadded / 8][4];
#pragma unroll
  for (int i = 0; i < kPadded / 2; ++i) sums[i / 4][i % 4] = 0;
  Softmax<kTile> softmax;

  const auto start_scores = [&] {
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) scores[i / 4][i % 4] = 0;
    keys.wait_full();
    ptx::pin(scores);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const uint64_t tile = keys.descriptor(keys.address(), i);
      if constexpr (is_large(kDim)) {
        ptx::wgmma<kOperand>(scores, shared.queries.descriptor(shared.queries.base + warp / 4 * 64 * 128, i),
                             tile);
      } else {
        ptx::wgmma<kOperand>(scores, queries[i], tile);
      }
    }
    ptx::wgmma_commit_group();
  };
  const auto start_sums = [&] {
    values.wait_full();
    ptx::wgmma_fence();
    const uint32_t start = ptx::wgmma_start(values.address());
#pragma unroll
    for (int i = 0; i < kTile / 16; ++i)
      ptx::wgmma<kOperand, true>(sums, weights[i],
                                 ptx::wgmma_transposed_descriptor(start + i * 128, values.kPanelBytes));
    ptx::wgmma_commit_group();
  };
  const auto weigh = [&](int tile) {
    ptx::pin(scores);
    keys.release();
    const bool masked = tile * kTile >= work.start || work.start + kQueries - tile * kTile > p.prompt.window;
    softmax.add(scores, masked, query - tile * kTile - 2 * column, p);
  };
  const auto narrow_weights = [&] {
#pragma unroll
    for (int i = 0; i < kTile / 16; ++i) {
      const float (&a)[4] = scores[2 * i], (&b)[4] = scores[2 * i + 1];
      weights[i] = {narrow_pair(a[0], a[1], kDtype), narrow_pair(a[2], a[3], kDtype),
                    narrow_pair(b[0], b[1], kDtype), narrow_pair(b[2], b[3], kDtype)};
      ptx::pin(weights[i]);
    }
    ptx::pin(sums);
  };

  start_scores();
  ptx::wgmma_wait_group<0>();
  weigh(work.last);
  narrow_weights();
#pragma unroll 1
  for (int tile = work.last - 1; tile >= work.first; --tile) {
    start_scores();
    start_sums();
    ptx::wgmma_wait_group<1>();
    weigh(tile);
    ptx::pin(scores);
    // Waiting for the next keys here is a loop, which keeps ptxas from moving the wait below above the
    // softmax.
    if (tile > work.first) keys.wait_full();
    ptx::wgmma_wait_group<0>();
    ptx::pin(sums);
    values.release();
#pragma unroll
    for (int i = 0; i < kPadded / 2; ++i) sums[i / 4][i % 4] *= softmax.kept[i / 2 % 2];
    narrow_weights();
  }
  start_sums();
  ptx::wgmma_wait_group<0>();
  ptx::pin(sums);

  // After a trade with its neighbour a lane has four consecutive outputs, and four lanes write a whole
  // sector.
  const bool odd = column % 2;
  const float sink = sink_score<kDtype>(h, work.head);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float total = softmax.total[row];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    total += ptx::ex2(fmaf(softmax.top[row], -p.prompt.scale * kLog2e, sink));
    const float inverse = __fdividef(1, total);
    auto* out = static_cast<uint2*>(p.prompt.out) + (token(row) * h.heads + work.head) * (kDim / 4) +
                2 * odd + column / 2;
    const auto pair = [&](int block) {
      return narrow_pair(sums[block][2 * row] * inverse, sums[block][2 * row + 1] * inverse, kDtype);
    };
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const uint32_t first = pair(2 * i), second = pair(2 * i + 1),
                     traded = __shfl_xor_sync(~0u, odd ? first : second, 1);
      if (query + 8 * row < p.prompt.tokens) out[4 * i] = odd ? uint2{traded, second} : uint2{first, traded};
    }
  }
}

template <Dtype kDtype, int kDim>
__global__ void __launch_bounds__(kThreads, 1) prompt_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  constexpr int kTile = tile_tokens(kDim);
  Shared<kDim> shared(ptx::shared_address(memory));
  if (ptx::elect_sync()) {
    shared.keys.init(warp), shared.values.init(warp), shared.queries.init(warp);
    ptx::fence_mbarrier_init();
  }
  const Work work(p, kTile);
  __syncthreads();
  ptx::griddepcontrol_wait();

  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<24>();
    if (warp > kConsumerWarps || !ptx::elect_sync()) return;
    const int cache = work.sequence * p.heads.kv_heads + work.head / (p.heads.heads / p.heads.kv_heads);
    if constexpr (is_large(kDim)) shared.queries.load(p.queries, work.head * kDim, work.start, work.sequence);
#pragma unroll 1
    for (int tile = work.last; tile >= work.first; --tile)
      shared.keys.load(p.keys, 0, tile * kTile, cache), shared.values.load(p.values, 0, tile * kTile, cache);
  } else {
    ptx::setmaxnreg_inc<240>();
    consume<kDtype>(p, work, shared, warp);
  }
}

}  // namespace

void run_prompt_attention(const Heads& heads, const Prompt& prompt, void* stream) {
  // It ends with the prompt, so whatever the rest of the cache holds reads as zeros.
  const auto map = [&](const void* cache) {
    return tensor_map(cache,
                      {{heads.head_dim, 2, 64},
                       {prompt.tokens, heads.head_dim * 2, tile_tokens(heads.head_dim)},
                       {heads.batch * heads.kv_heads, int64_t(heads.capacity) * heads.head_dim * 2, 1}},
                      CU_TENSOR_MAP_SWIZZLE_128B);
  };
  Params p{{}, map(heads.keys), map(heads.values), heads, prompt, SoftCap(heads.softcap / prompt.scale)};
  if (is_large(heads.head_dim)) {
    const int64_t features = (heads.heads + 2 * heads.kv_heads) * heads.head_dim;
    p.queries = tensor_map(heads.qkv,
                           {{features, 2, 64},
                            {prompt.tokens, features * 2, kQueries},
                            {heads.batch, prompt.tokens * features * 2, 1}},
                           CU_TENSOR_MAP_SWIZZLE_128B);
  }
  select_head(heads, [&](auto dtype, auto dim) {
    launch<prompt_kernel<dtype(), dim()>>(
        {.grid = dim3(heads.batch * heads.heads * ceil_div(prompt.tokens, kQueries)),
         .threads = kThreads,
         .smem_bytes = Shared<dim()>::kBytes,
         .overlap = true,
         .stream = stream},
        p);
  });
}

}  // namespace tcgen::cuda
