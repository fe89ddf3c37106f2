// RMSNorm with the residual add, alone or rounded to E4M3 for the GEMM that follows; a CTA holds one row in
// registers. And the gated activation, for layers that cannot run as one GEMM with it in the epilogue.
#include "fused/common.cuh"
#include "gemm/kernels.h"
#include "quantize/fp8_input.cuh"

namespace tcgen::cuda {
namespace {

static_assert(kMaxHeldRow == kMaxRowThreads * kHeldPieces * 16);
constexpr int kGateThreads = 256;

using Held = Piece[kHeldPieces];

__device__ __forceinline__ int piece_index(int held) { return threadIdx.x + held * blockDim.x; }

__device__ __forceinline__ int64_t row_start(const Rows& rows) { return int64_t(blockIdx.x) * rows.width; }

__device__ __forceinline__ void load_row(Held& held, const void* base, int64_t start, int width) {
#pragma unroll
  for (int i = 0; i < kHeldPieces; ++i)
    held[i] = load_piece(static_cast<const uint16_t*>(base) + start, piece_index(i), width);
}

__device__ __forceinline__ void store_row(const Held& held, void* base, int64_t start, int width) {
  auto* row = reinterpret_cast<uint4*>(static_cast<uint16_t*>(base) + start);
#pragma unroll
  for (int i = 0; i < 2 * kHeldPieces; ++i) {
    const int eight = 2 * piece_index(i / 2) + i % 2;
    const uint32_t* pairs = held[i / 2].pairs + i % 2 * 4;
    if (8 * eight < width) row[eight] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

// Calls use(piece, pair) for the pairs that this thread holds.
template <class Use>
__device__ __forceinline__ void for_each_pair(int width, Use use) {
#pragma unroll
  for (int i = 0; i < kHeldPieces; ++i) {
    if (i > 0 && 16 * piece_index(i) >= width) break;
#pragma unroll
    for (int j = 0; j < 8; ++j) use(i, j);
  }
}

template <Dtype kDtype>
__device__ __forceinline__ void normalize(Held& held, const Held& weights, float epsilon, bool plus_one,
                                          int width, float (&warp_sums)[kMaxRowThreads / 32]) {
  float squares[2] = {};
  for_each_pair(width, [&](int i, int j) {
    squares[j % 2] = add_products<kDtype>(squares[j % 2], held[i].pairs[j], held[i].pairs[j]);
  });
  const float total = block_sum(squares[0] + squares[1], warp_sums);
  const float inverse_rms = rsqrtf(__fdividef(total, width) + epsilon);
  for_each_pair(width, [&](int i, int j) {
    held[i].pairs[j] = normalize_pair<kDtype>(held[i].pairs[j], inverse_rms, weights[i].pairs[j], plus_one);
  });
}

template <Dtype kDtype, bool kPlain>
__device__ __forceinline__ void normalize_row(Held& held, const Prologue& prologue, const Rows& rows) {
  __shared__ float warp_sums[2][kMaxRowThreads / 32];
  const bool plus_one = !kPlain && prologue.plus_one, twice = !kPlain && prologue.inner_weight;
  Held weights, inner_weights, residual;
  load_row(weights, prologue.norm_weight, 0, rows.width);
  if (twice) load_row(inner_weights, prologue.inner_weight, 0, rows.width);
  ptx::griddepcontrol_wait();
  load_row(held, rows.x, row_start(rows), rows.width);
  if (prologue.residual) {
    load_row(residual, prologue.residual, row_start(rows), rows.width);
    if (twice)
      normalize<kDtype>(held, inner_weights, prologue.inner_epsilon, plus_one, rows.width, warp_sums[1]);
    for_each_pair(rows.width, [&](int i, int j) {
      held[i].pairs[j] = add_pairs<kDtype>(held[i].pairs[j], residual[i].pairs[j]);
    });
    store_row(held, prologue.residual, row_start(rows), rows.width);
  }
  normalize<kDtype>(held, weights, prologue.epsilon, plus_one, rows.width, warp_sums[0]);
}

constexpr int most_threads(bool plain) { return plain ? kMaxRowThreads : kMaxGeneralRow / 16; }

template <Dtype kDtype, bool kPlain>
__global__ void __launch_bounds__(most_threads(kPlain))
    norm_kernel(const bool early, const Prologue prologue, const Rows rows) {
  enter_chain(early);
  Held held;
  normalize_row<kDtype, kPlain>(held, prologue, rows);
  store_row(held, rows.out, row_start(rows), rows.width);
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kGateThreads)
    gate_kernel(const bool early, const Activation activation, const Rows rows) {
  enter_chain(early);
  const int column = 8 * (blockIdx.y * kGateThreads + threadIdx.x);
  const auto* x = static_cast<const uint16_t*>(rows.x) + 2 * row_start(rows) + column;
  auto* out = static_cast<uint16_t*>(rows.out) + row_start(rows) + column;
  ptx::griddepcontrol_wait();
  if (column >= rows.width) return;
  const uint4 gate = ptx::ld_global_streaming_v4(x), up = ptx::ld_global_streaming_v4(x + rows.width);
  *reinterpret_cast<uint4*>(out) = gated(activation, gate, up, kDtype);
}

template <Dtype kDtype, bool kPlain, bool kNamesBarriers>
__global__ void __launch_bounds__(most_threads(kPlain))
    rounding_kernel(const bool early, const Prologue prologue, const Rows rows, const int pieces,
                    float* scales) {
#if __CUDA_ARCH__ >= 890
  begin_rounding<kNamesBarriers>(early);
  Held held;
  normalize_row<kDtype, kPlain>(held, prologue, rows);
  const auto for_each_piece = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kHeldPieces; ++i) use(piece_index(i), held[i]);
  };
  round_row<kDtype>(for_each_piece, pieces,
                    static_cast<uint8_t*>(rows.out) + int64_t(blockIdx.x) * pieces * 16, scales + blockIdx.x);
#endif
}

template <class Use>
void select_norm(const Prologue& prologue, const Rows& rows, Use use) {
  select_dtype(rows.dtype, [&](auto dtype) {
    select<false, true>(prologue.plain(), [&](auto plain) { use(dtype, plain); });
  });
}

}  // namespace

void run_prologue(const Card& card, const Prologue& prologue, const Rows& rows, void* stream) {
  // Few rows are bound by latency, and then a thread's instructions count.
  const int threads = row_threads(ceil_div(rows.width, 16), rows.count <= card.sms ? 1 : kHeldPieces);
  select_norm(prologue, rows, [&](auto dtype, auto plain) {
    launch_chained<norm_kernel<dtype(), plain()>>(
        card, {.grid = dim3(rows.count), .threads = threads, .stream = stream}, rows.x, prologue, rows);
  });
}

void run_gate(const Card& card, Activation activation, const Rows& rows, void* stream) {
  const dim3 grid(rows.count, ceil_div(rows.width, 8 * kGateThreads));
  select_dtype(rows.dtype, [&](auto dtype) {
    launch_chained<gate_kernel<dtype()>>(card, {.grid = grid, .threads = kGateThreads, .stream = stream},
                                         rows.x, activation, rows);
  });
}

void round_prologue(const Call& call, uint8_t* rounded, float* scales) {
  const Problem& problem = call.problem;
  const int pieces = problem.weights.k_tiles * (kTileK / 16);
  const Rows rows{problem.x, rounded, problem.dtype, problem.m, problem.k};
  select_norm(*call.prologue, rows, [&](auto dtype, auto plain) {
    plan_rounding(call, [&](auto names_barriers, const Launch& how, bool early) {
      raise_smem_limit<rounding_kernel<dtype(), plain(), names_barriers()>>();
      launch<rounding_kernel<dtype(), plain(), names_barriers()>>(how, early, *call.prologue, rows, pieces,
                                                                  scales);
    });
  });
}

}  // namespace tcgen::cuda
