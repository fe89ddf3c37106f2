// The experts of a decoding step whose tokens are too few to share any: two kernels, and no sorting.
//
// Every CTA reads its experts off the router's logits. In the first kernel it takes 16 gate and 16 up rows of
// one chosen expert, and applies the activation. In the second it takes the same 16 down rows of all of a
// token's experts, and adds their weighted sum to the residual. The choice is older than the first kernel, so
// the second's weights are on their way before that ends.
//
// A block is (lanes, ways, teams): a team has one strip of 16 rows, and its warps take turns at the k tiles.
// With one token, mma.sync's 8 columns are free to share the input: column c holds what meets a tile's step c
// and is zero in the other steps, so a tile's input is one load of two registers.
//
// A warp has one tile in flight. Up to six were tried on an H100, and more warps with fewer registers won.
#include <algorithm>

#include "fused/ranking.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kStripRows = 16, kMaxWarps = 32, kRegisters = 48;
static_assert(kMaxMixedExperts <= kMaxWarps);

// Where the warps of each team meet.
struct Products {
  float parts[kMaxWarps][kStripRows];
  RowTerms terms[kMaxMixedExperts][kStripRows];

  // The layer's output, rounded as a GEMM would round it.
  __device__ __forceinline__ uint16_t output(int team, int row, Dtype dtype) const {
    float sum = 0;
    for (int first = 0; first < blockDim.y; first += 4) {
#pragma unroll
      for (int way = first; way < first + 4; ++way)
        sum += way < blockDim.y ? parts[team * blockDim.y + way][row] : 0;
    }
    return narrow_pair(terms[team][row].apply(sum), 0, dtype);
  }
};

// One warp's share of a strip times one row of input. Constructing it requests the first weights.
template <Dtype kDtype, Format kFormat>
class Strip {
  using Decoder = Decoder16<kDtype, kFormat>;

 public:
  __device__ __forceinline__ Strip(const Problem& layer, int expert, int first_row)
      : layer_(layer), rows_(layer, expert, first_row) {
    const uint8_t* tiles = group_tiles(layer.weights, expert, first_row / kGroupRows, tile_bytes(kFormat));
    const int row = first_row % kGroupRows + column();
    codes_ = tiles + chunk_offset(row, chunk()),
    to_scales_ = chunk_scale_offset(kFormat, row, chunk()) - chunk_offset(row, chunk());
    load_weights(threadIdx.y);
    rows_.load_bias(layer, expert, first_row);
  }

  __device__ __forceinline__ void multiply(int input_row, Products& products) {
    const Decoder decoder = rows_.decoder<Decoder>(0);
    float sums[4] = {};
#pragma unroll 1
    for (int k_tile = threadIdx.y;; load_weights(k_tile)) {
      add(sums, load_input(input_row, k_tile), decoder);
      k_tile += blockDim.y;
      if (k_tile >= layer_.weights.k_tiles) break;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = sums[2 * half] + sums[2 * half + 1];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (chunk() == 0) products.parts[threadIdx.z * blockDim.y + threadIdx.y][8 * half + column()] = sum;
    }
    if (threadIdx.y == 0 && threadIdx.x < kStripRows)
      products.terms[threadIdx.z][threadIdx.x] = rows_.terms<Decoder>(kDtype);
  }

 private:
  static __device__ __forceinline__ int column() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int chunk() { return threadIdx.x % 4; }

  __device__ __forceinline__ void load_weights(int k_tile) {
    const uint8_t* codes = codes_ + k_tile * tile_bytes(kFormat);
    low_ = ptx::ld_global_streaming_v4(codes), high_ = ptx::ld_global_streaming_v4(codes + 8 * kRowBytes);
    scale_words_ = ptx::ld_global_streaming_v2(codes + to_scales_);
  }

  __device__ __forceinline__ uint2 load_input(int row, int k_tile) const {
    const int k = k_tile * kTileK + 32 * chunk() + 4 * column();
    return k < layer_.k ? static_cast<const uint2*>(layer_.x)[unsigned(row * layer_.k + k) / 4] : uint2{};
  }

  __device__ __forceinline__ void add(float (&sums)[4], uint2 own_input, const Decoder& decoder) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 fragments[4];
      const uint32_t selector = scale_selector(chunk_scale_byte(kFormat, chunk(), half));
      Decoder::block(half_of(low_, half), half_of(high_, half), decoder.scales(scale_words_, selector),
                     fragments);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint2 input = column() == 4 * half + step ? own_input : uint2{};
        ptx::mma_m16n8k16<kDtype>(sums, fragments[step], input.x, input.y);
      }
    }
  }

  const Problem& layer_;
  LaneRows rows_;
  const uint8_t* codes_;
  int to_scales_;
  uint4 low_, high_;
  uint2 scale_words_;
};

template <Dtype kDtype>
__device__ __forceinline__ uint16_t activate(const Mixture& m, uint16_t gate, uint16_t up) {
  if (m.gate) {
    uint32_t pair[] = {up};
    apply_gate(m.gate, {uint32_t(gate)}, pair, kDtype);
    return pair[0];
  }
  const auto rounded = [](float x) { return widen(narrow_pair(x, 0, kDtype), kDtype); };
  const float limit = rounded(m.limit), x = widen(gate, kDtype), y = widen(up, kDtype);
  const float gated = x > limit ? limit : x, linear = fabsf(y) > limit ? copysignf(limit, y) : y;
  const float sigmoid = rounded(__fdividef(1, 1 + __expf(-rounded(gated * m.alpha))));
  return narrow_pair(rounded(linear + 1) * rounded(gated * sigmoid), 0, kDtype);
}

__device__ __forceinline__ bool in_first_warp() { return threadIdx.y == 0 && threadIdx.z == 0; }

// The grid is (strips, choices, tokens). Once its own weights are in, a CTA asks L2 for `ahead_bytes`
// of its expert's down weights.
template <Dtype kDtype, Format kFormat>
__global__ void __maxnreg__(kRegisters) up_kernel(const __grid_constant__ Mixture m, const int ahead_bytes) {
  __shared__ Products products;
  __shared__ int expert;
  const bool alternating = !m.gate;
  const int first_output = blockIdx.x * kStripRows, choice = blockIdx.y, token = blockIdx.z;
  enter_chain(false);
  if (in_first_warp()) {
    const Ranking<kDtype> ranking(m.scores, token, choice + 1);
    if (threadIdx.x == choice) expert = ranking.expert();
  }
  __syncthreads();
  const int first_row =
      alternating ? 2 * first_output + threadIdx.z * kStripRows : first_output + threadIdx.z * m.down.k;
  Strip<kDtype, kFormat> strip(m.up, expert, first_row);
  strip.multiply(token, products);
  if (in_first_warp() && threadIdx.x == 0 && ahead_bytes) {
    ptx::prefetch_l2(group_tiles(m.down.weights, expert, 0, tile_bytes(kFormat)) + blockIdx.x * ahead_bytes,
                     ahead_bytes);
  }
  __syncthreads();
  if (!in_first_warp()) return;
  const int lane = threadIdx.x, own = products.output(lane / kStripRows, lane % kStripRows, kDtype);
  const int gate = __shfl_sync(~0u, own, alternating ? 2 * lane : lane),
            up = __shfl_sync(~0u, own, alternating ? 2 * lane + 1 : lane + kStripRows);
  auto* out = static_cast<uint16_t*>(m.up.out) + (token * m.scores.top_k + choice) * m.down.x_stride;
  if (lane < kStripRows) out[first_output + lane] = activate<kDtype>(m, gate, up);
}

// The grid is (strips, tokens). It follows up_kernel, so all but that one's output is there from the start.
template <Dtype kDtype, Format kFormat>
__global__ void __maxnreg__(kRegisters) down_kernel(const __grid_constant__ Mixture m) {
  __shared__ Products products;
  __shared__ int experts[32];
  __shared__ float weights[32];
  __shared__ uint16_t residual[kStripRows];
  const int top_k = m.scores.top_k, token = blockIdx.y, first_row = blockIdx.x * kStripRows;
  const bool writes = in_first_warp() && threadIdx.x < min(kStripRows, m.down.weights.n - first_row);
  auto* out =
      static_cast<uint16_t*>(m.down.out) + int64_t(token) * m.down.weights.n + first_row + threadIdx.x;
  if (in_first_warp()) {
    const uint16_t held = writes ? *out : 0;
    const Ranking<kDtype> ranking(m.scores, token, top_k);
    experts[threadIdx.x] = ranking.expert();
    weights[threadIdx.x] = widen(ranking.weight(m.scores.normalize), kDtype);
    if (writes) residual[threadIdx.x] = held;
  }
  __syncthreads();
  Strip<kDtype, kFormat> strip(m.down, experts[threadIdx.z], first_row);
  enter_chain(false);
  strip.multiply(token * top_k + threadIdx.z, products);
  __syncthreads();
  if (!in_first_warp()) return;
  float sum = 0;
#pragma unroll 4
  for (int choice = threadIdx.x / kStripRows; choice < top_k; choice += 2)
    sum =
        fmaf(weights[choice], widen(products.output(choice, threadIdx.x % kStripRows, kDtype), kDtype), sum);
  sum += __shfl_xor_sync(~0u, sum, kStripRows);
  if (writes) *out = add_pairs<kDtype>(residual[threadIdx.x], narrow_pair(sum, 0, kDtype));
}

// As many ways as leave all CTAs resident at once with `sm_warps` warps on an SM, and all ways busy.
template <auto kKernel, class... Args>
void launch_strips(const Card& card, dim3 grid, int teams, int sm_warps, const Problem& layer, void* stream,
                   const Args&... args) {
  const int per_sm = ceil_div(int(grid.x * grid.y * grid.z), card.sms), k_tiles = layer.weights.k_tiles;
  const int turns = ceil_div(k_tiles, std::max(1, sm_warps / (per_sm * teams)));
  const Link link(stream);
  raise_smem_limit<kKernel>();
  with_config({.grid = grid, .overlap = card.code_sm >= 90, .stream = stream},
              [&](cudaLaunchConfig_t config) {
                config.blockDim = dim3(32, ceil_div(k_tiles, turns), teams);
                check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
              });
  link.close(layer.out);
}

}  // namespace

void run_mixture(const Card& card, const Mixture& m, void* stream) {
  // Measured on an H100 with the shapes of Qwen3-30B-A3B and gpt-oss-20b. More ahead holds up the first
  // kernel.
  constexpr int kAheadBytes = 7 << 20, kUpWarps = 24, kDownWarps = kMaxWarps;
  const Weights& down = m.down.weights;
  const int tokens = m.scores.tokens, top_k = m.scores.top_k, strips = m.down.k / kStripRows;
  const int64_t expert_bytes = int64_t(down.groups()) * down.k_tiles * tile_bytes(down.format);
  const int ahead_bytes = std::min<int64_t>(expert_bytes, kAheadBytes / (tokens * top_k)) / strips / 16 * 16;
  select_dtype(m.up.dtype, [&](auto dtype) {
    select_format(down.format, [&](auto format) {
      launch_strips<up_kernel<dtype(), format()>>(card, dim3(strips, top_k, tokens), 2, kUpWarps, m.up,
                                                  stream, m, ahead_bytes);
      launch_strips<down_kernel<dtype(), format()>>(card, dim3(ceil_div(down.n, kStripRows), tokens), top_k,
                                                    kDownWarps, m.down, stream, m);
    });
  });
}

}  // namespace tcgen::cuda
