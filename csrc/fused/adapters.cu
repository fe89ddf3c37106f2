// LoRA adapters for a few rows, in two kernels behind the layers' GEMM. They read each adapter's matrices
// where those lie, so nothing can go stale.
//
// The first multiplies the GEMM's input by `a`. That needs nothing from the GEMM, so in a graph the two run
// side by side. The second multiplies by `b`, adds that to the GEMM's result, and applies the gate.
#include "fused/common.cuh"

namespace tcgen::cuda {
namespace {

constexpr int kTokens = 4, kReduceThreads = 256, kExpandThreads = 128;

// Four consecutive values, as they are stored.
template <Dtype kDtype>
struct Quad {
  std::conditional_t<kDtype == Dtype::kFp32, float4, uint2> bits;

  __device__ __forceinline__ float4 widened() const {
    if constexpr (kDtype == Dtype::kFp32) {
      return bits;
    } else {
      const float2 low = widen_pair(bits.x, kDtype), high = widen_pair(bits.y, kDtype);
      return {low.x, low.y, high.x, high.y};
    }
  }
};

__device__ __forceinline__ float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// A CTA takes kTokens rows. Past the last row it repeats that one.
__device__ __forceinline__ int64_t token(const Rows& rows, int i) {
  return min(int(blockIdx.y) * kTokens + i, rows.count - 1);
}
__device__ __forceinline__ int tokens(const Rows& rows) {
  return min(kTokens, rows.count - int(blockIdx.y) * kTokens);
}

// A CTA takes one row of one `a`.
template <Dtype kDtype, Dtype kWeights>
__global__ void __launch_bounds__(kReduceThreads, 4)
    reduce_kernel(const bool early, const __grid_constant__ Adapted p, const Rows rows) {
  __shared__ float warp_sums[kTokens][32];
  enter_chain(early);
  const Adapter* adapter = p.adapters;
  while (blockIdx.x >= adapter->first_rank + adapter->rank) ++adapter;
  const int quads = p.inputs / 4;
  const auto* a =
      static_cast<const Quad<kWeights>*>(adapter->a) + int64_t(blockIdx.x - adapter->first_rank) * quads;
  const auto* input = static_cast<const Quad<kDtype>*>(p.input);
  float sums[kTokens] = {};
#pragma unroll 4
  for (int k = threadIdx.x; k < quads; k += kReduceThreads) {
    const float4 weights = a[k].widened();
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      sums[i] = add_dot(sums[i], weights, input[token(rows, i) * quads + k].widened());
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) sums[i] = block_sum(sums[i], warp_sums[i]);
  ptx::griddepcontrol_wait();
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (threadIdx.x == i && i < tokens(rows)) p.reduced[token(rows, i) * p.ranks + blockIdx.x] = sums[i];
  }
}

// A thread takes one of the GEMM's outputs. With a gate, the second half of the threads take the second
// operands.
template <Dtype kDtype, Dtype kWeights>
__global__ void __launch_bounds__(kExpandThreads)
    expand_kernel(const __grid_constant__ Adapted p, const Rows rows) {
  __shared__ uint32_t gates[kExpandThreads / 2][kTokens / 2];
  const int parts = p.gate ? 2 : 1, run = kExpandThreads / parts, part = threadIdx.x / run,
            own = threadIdx.x % run;
  const int column = blockIdx.x * run + own, output = part * rows.width + min(column, rows.width - 1);
  // Calls use(adapter, its row of b) for those that add to this thread's output.
  const auto for_each_adapter = [&](auto use) {
#pragma unroll 1
    for (const Adapter* adapter = p.adapters; adapter < p.adapters + p.count; ++adapter) {
      if (const unsigned row = output - adapter->first; row < adapter->outputs)
        use(*adapter, static_cast<const Quad<kWeights>*>(adapter->b) + int64_t(row) * (adapter->rank / 4));
    }
  };
  if (column % 8 == 0 && column < rows.width && blockIdx.y == 0)
    for_each_adapter([](const Adapter& adapter, const auto* b) {
      ptx::prefetch_l2(b, 8 * (adapter.rank / 4) * sizeof(*b));
    });
  enter_chain(false);

  uint16_t results[kTokens];
  float terms[kTokens] = {};
#pragma unroll
  for (int i = 0; i < kTokens; ++i)
    results[i] = static_cast<const uint16_t*>(rows.x)[token(rows, i) * parts * rows.width + output];
  for_each_adapter([&](const Adapter& adapter, const auto* b) {
    const auto* reduced = reinterpret_cast<const float4*>(p.reduced + adapter.first_rank);
    float sums[kTokens] = {};
#pragma unroll 4
    for (int k = 0; k < adapter.rank / 4; ++k) {
      const float4 weights = b[k].widened();
#pragma unroll
      for (int i = 0; i < kTokens; ++i)
        sums[i] = add_dot(sums[i], weights, reduced[token(rows, i) * (p.ranks / 4) + k]);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) terms[i] = fmaf(sums[i], adapter.scale, terms[i]);
  });
  uint32_t pairs[kTokens / 2];
#pragma unroll
  for (int i = 0; i < kTokens; i += 2)
    pairs[i / 2] = narrow_pair(widen(results[i], kDtype) + terms[i],
                               widen(results[i + 1], kDtype) + terms[i + 1], kDtype);
  if (p.gate) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      if (part == 0) gates[own][i] = pairs[i];
    }
    __syncthreads();
    if (part == 0) return;
    apply_gate(p.gate, gates[own], pairs, kDtype);
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (column < rows.width && i < tokens(rows))
      static_cast<uint16_t*>(rows.out)[token(rows, i) * rows.width + column] = pairs[i / 2] >> i % 2 * 16;
  }
}

}  // namespace

void run_adapters(const Card& card, const Adapted& adapted, const Rows& rows, void* stream) {
  const int token_tiles = ceil_div(rows.count, kTokens), outputs = rows.width * (adapted.gate ? 2 : 1);
  const Launch reduce{.grid = dim3(adapted.ranks, token_tiles), .threads = kReduceThreads, .stream = stream},
      expand{.grid = dim3(ceil_div(outputs, kExpandThreads), token_tiles),
             .threads = kExpandThreads,
             .overlap = card.code_sm >= 90,
             .stream = stream};
  select_dtype(rows.dtype, [&](auto dtype) {
    select<Dtype::kFp32, dtype()>(adapted.fp32 ? Dtype::kFp32 : dtype(), [&](auto weights) {
      launch_chained<reduce_kernel<dtype(), weights()>>(card, reduce, rows.x, adapted, rows);
      // To the chain this is a GEMM: it releases the next kernel after its wait, and writes one output.
      const Link link(stream);
      raise_smem_limit<expand_kernel<dtype(), weights()>>();
      launch<expand_kernel<dtype(), weights()>>(expand, adapted, rows);
      link.close(rows.out);
    });
  });
}

}  // namespace tcgen::cuda
