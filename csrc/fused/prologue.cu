// RMSNorm with the residual add, and the gated activation: alone, or rounded to E4M3 for the GEMM that
// follows.
//
// A CTA holds one row in registers, except for a gate that is not rounded, which needs nothing of its row.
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
__device__ __forceinline__ void normalize_row(Held& held, const Prologue& prologue, const Rows& rows) {
  __shared__ float warp_sums[kMaxRowThreads / 32];
  Held weights, residual;
  load_row(weights, prologue.norm_weight, 0, rows.width);
  ptx::griddepcontrol_wait();
  load_row(held, rows.x, row_start(rows), rows.width);
  if (prologue.residual) {
    load_row(residual, prologue.residual, row_start(rows), rows.width);
    for_each_pair(rows.width, [&](int i, int j) {
      held[i].pairs[j] = add_pairs<kDtype>(held[i].pairs[j], residual[i].pairs[j]);
    });
    store_row(held, prologue.residual, row_start(rows), rows.width);
  }
  float squares[2] = {};
  for_each_pair(rows.width, [&](int i, int j) {
    squares[j % 2] = add_products<kDtype>(squares[j % 2], held[i].pairs[j], held[i].pairs[j]);
  });
  const int lane = threadIdx.x % 32;
  const float own = warp_sum(squares[0] + squares[1]);
  if (lane == 0) warp_sums[threadIdx.x / 32] = own;
  __syncthreads();
  const float total = warp_sum(lane < blockDim.x / 32 ? warp_sums[lane] : 0);
  const float inverse_rms = rsqrtf(__fdividef(total, rows.width) + prologue.epsilon);
  for_each_pair(rows.width, [&](int i, int j) {
    held[i].pairs[j] = normalize_pair<kDtype>(held[i].pairs[j], inverse_rms, weights[i].pairs[j]);
  });
}

template <Activation kGate>
__device__ __forceinline__ float activate(float x) {
  if constexpr (kGate == Activation::kGelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
  // (1 + tanh(u)) / 2 is the sigmoid of 2 u.
  const float logit = kGate == Activation::kSilu ? x : 1.59576912f * fmaf(0.044715f * x * x, x, x);
  return __fdividef(x, 1 + __expf(-logit));
}

template <Dtype kDtype, Activation kGate>
__device__ __forceinline__ uint32_t gate_pair(uint32_t gate, uint32_t up) {
  const float2 x = widen_pair<kDtype>(gate);
  return multiply_pairs<kDtype>(narrow_pair(activate<kGate>(x.x), activate<kGate>(x.y), kDtype), up);
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxRowThreads)
    norm_kernel(const bool early, const Prologue prologue, const Rows rows) {
  enter_chain(early);
  Held held;
  normalize_row<kDtype>(held, prologue, rows);
  store_row(held, rows.out, row_start(rows), rows.width);
}

template <Dtype kDtype, Activation kGate>
__global__ void __launch_bounds__(kGateThreads) gate_kernel(const bool early, const Rows rows) {
  enter_chain(early);
  const int column = 8 * (blockIdx.y * kGateThreads + threadIdx.x);
  const auto* x = static_cast<const uint16_t*>(rows.x) + 2 * row_start(rows) + column;
  auto* out = static_cast<uint16_t*>(rows.out) + row_start(rows) + column;
  ptx::griddepcontrol_wait();
  if (column >= rows.width) return;
  const uint4 gate = ptx::ld_global_streaming_v4(x), up = ptx::ld_global_streaming_v4(x + rows.width);
  *reinterpret_cast<uint4*>(out) = {
      gate_pair<kDtype, kGate>(gate.x, up.x), gate_pair<kDtype, kGate>(gate.y, up.y),
      gate_pair<kDtype, kGate>(gate.z, up.z), gate_pair<kDtype, kGate>(gate.w, up.w)};
}

// With no gate, it normalises.
template <Dtype kDtype, Activation kGate>
__global__ void __launch_bounds__(kMaxRowThreads)
    rounding_kernel(const Prologue prologue, const Rows rows, const int pieces, float* scales) {
#if __CUDA_ARCH__ >= 890
  enter_chain(false);
  Held held;
  if constexpr (kGate == Activation::kNone) {
    normalize_row<kDtype>(held, prologue, rows);
  } else {
    Held up;
    load_row(held, rows.x, 2 * row_start(rows), rows.width);
    load_row(up, rows.x, 2 * row_start(rows) + rows.width, rows.width);
    for_each_pair(rows.width, [&](int i, int j) {
      held[i].pairs[j] = gate_pair<kDtype, kGate>(held[i].pairs[j], up[i].pairs[j]);
    });
  }
  const auto for_each_piece = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kHeldPieces; ++i) use(piece_index(i), held[i]);
  };
  round_row<kDtype>(for_each_piece, pieces,
                    static_cast<uint8_t*>(rows.out) + int64_t(blockIdx.x) * pieces * 16, scales + blockIdx.x);
#endif
}

}  // namespace

void run_prologue(const Card& card, const Prologue& prologue, const Rows& rows, void* stream) {
  select_dtype(rows.dtype, [&](auto dtype) {
    if (prologue.norm_weight) {
      // Few rows are bound by latency, and then a thread's instructions count.
      const int threads = row_threads(ceil_div(rows.width, 16), rows.count <= card.sms ? 1 : kHeldPieces);
      return launch_chained<norm_kernel<dtype()>>(
          card, {.grid = dim3(rows.count), .threads = threads, .stream = stream}, rows.x, prologue, rows);
    }
    const dim3 grid(rows.count, ceil_div(rows.width, 8 * kGateThreads));
    select<Activation::kSilu, Activation::kGelu, Activation::kGeluTanh>(prologue.gate, [&](auto gate) {
      launch_chained<gate_kernel<dtype(), gate()>>(
          card, {.grid = grid, .threads = kGateThreads, .stream = stream}, rows.x, rows);
    });
  });
}

void round_prologue(const Call& call, uint8_t* rounded, float* scales) {
  const Problem& problem = call.problem;
  const int pieces = problem.weights.k_tiles * (kTileK / 16);
  const Rows rows{problem.x, rounded, problem.dtype, problem.m, problem.k};
  const Launch how{.grid = dim3(rows.count),
                   .threads = row_threads(pieces),
                   .overlap = call.overlap(),
                   .stream = call.stream};
  select_dtype(rows.dtype, [&](auto dtype) {
    select<Activation::kNone, Activation::kSilu, Activation::kGelu, Activation::kGeluTanh>(
        call.prologue->gate, [&](auto gate) {
          raise_smem_limit<rounding_kernel<dtype(), gate()>>();
          launch<rounding_kernel<dtype(), gate()>>(how, *call.prologue, rows, pieces, scales);
        });
  });
}

}  // namespace tcgen::cuda
