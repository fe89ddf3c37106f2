// The operators that run between a decoder's GEMMs; tcgen_ops/ops/fused.py describes them.
#include "bindings/fused.h"

namespace tcgen::bindings {

#ifdef TCGEN_WITH_CUDA
namespace {

Tensor add_rms_norm(Tensor x, std::optional<Tensor> residual, Tensor weight, double epsilon) {
  const Prologue norm = to_norm(x, residual, weight, epsilon);
  Rows rows = to_rows(x);
  Tensor out = empty_like(x, x.sizes().vec(), x.scalar_type());
  rows.out = out.data_ptr();
  on_device(x, [&](const Card& card, void* stream) { cuda::run_prologue(card, norm, rows, stream); });
  return out;
}

Tensor gate(Tensor x, std::string name) {
  const Activation activation = to_activation(name);
  Rows rows = to_rows(x, 2);
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = rows.width;
  Tensor out = empty_like(x, sizes, x.scalar_type());
  rows.out = out.data_ptr();
  on_device(x, [&](const Card& card, void* stream) { cuda::run_gate(card, activation, rows, stream); });
  return out;
}

Heads to_heads(const Tensor& qkv, const Tensor& keys, const Tensor& values, const Tensor& cos,
               const Tensor& sin, const std::optional<Tensor>& q_norm, const std::optional<Tensor>& k_norm,
               double epsilon, const std::optional<Tensor>& sinks) {
  const Rows rows = to_rows(qkv);
  require(keys.dim() == 4 && qkv.dim() == 3 && qkv.size(0) == keys.size(0),
          "qkv must be [batch, tokens, features] and the cache [batch, heads, capacity, head_dim]");
  const int64_t kv_heads = keys.size(1), capacity = keys.size(2), dim = keys.size(3);
  require(dim == 64 || dim == 128, "a head must have 64 or 128 dimensions, got ", dim);
  const int64_t heads = rows.width / dim - 2 * kv_heads;
  require(rows.width % dim == 0 && kv_heads > 0 && heads > 0 && heads % kv_heads == 0, rows.width,
          " features are not the queries, keys and values of ", kv_heads, " cached heads");
  require(qkv.size(1) <= capacity && capacity <= 1 << 24, "a cache of ", capacity, " tokens cannot take ",
          qkv.size(1), ", or exceeds 2^24");
  require(q_norm.has_value() == k_norm.has_value(), "queries and keys are both normalised, or neither");
  return {qkv.data_ptr(),
          operand("the keys", keys, qkv, keys.numel()),
          operand("the values", values, qkv, keys.numel()),
          operand("cos", cos, qkv, capacity * dim),
          operand("sin", sin, qkv, capacity * dim),
          q_norm ? operand("q_norm", *q_norm, qkv, dim) : nullptr,
          k_norm ? operand("k_norm", *k_norm, qkv, dim) : nullptr,
          float(epsilon),
          rows.dtype,
          int(keys.size(0)),
          int(heads),
          int(kv_heads),
          int(dim),
          int(capacity),
          sinks ? operand("the sinks", *sinks, qkv, heads) : nullptr};
}

void rotate_prompt(Tensor qkv, Tensor keys, Tensor values, Tensor cos, Tensor sin,
                   std::optional<Tensor> q_norm, std::optional<Tensor> k_norm, double epsilon,
                   std::optional<Tensor> sinks) {
  const Heads heads = to_heads(qkv, keys, values, cos, sin, q_norm, k_norm, epsilon, sinks);
  on_device(qkv, [&](const Card& card, void* stream) { cuda::run_rotary(card, heads, qkv.size(1), stream); });
}

Tensor attend_prompt(Tensor qkv, Tensor keys, Tensor values, Tensor cos, Tensor sin,
                     std::optional<Tensor> q_norm, std::optional<Tensor> k_norm, double epsilon,
                     std::optional<Tensor> sinks, double scale, int64_t window) {
  const Heads heads = to_heads(qkv, keys, values, cos, sin, q_norm, k_norm, epsilon, sinks);
  require(scale > 0 && window >= 0, "attention takes a positive scale, and a window of 0 or more");
  const int tokens = qkv.size(1);
  Tensor out = empty_like(qkv, {heads.batch, tokens, heads.heads * heads.head_dim}, qkv.scalar_type());
  on_device(qkv, [&](const Card& card, [[maybe_unused]] void* stream) {
    require(card.sm == 90 && card.native, "this attention kernel needs Hopper, and a build for it");
#ifdef TCGEN_WITH_SM90
    cuda::run_rotary(card, heads, tokens, stream);
    const int seen = window && window < tokens ? window : kMaxExtent;
    cuda::run_prompt_attention(heads, {out.data_ptr(), tokens, seen, float(scale)}, stream);
#endif
  });
  return out;
}

Tensor attend_step(Tensor qkv, Tensor keys, Tensor values, Tensor cos, Tensor sin,
                   std::optional<Tensor> q_norm, std::optional<Tensor> k_norm, double epsilon,
                   std::optional<Tensor> sinks, Tensor positions, Tensor counters, double scale,
                   int64_t window) {
  Step step{to_heads(qkv, keys, values, cos, sin, q_norm, k_norm, epsilon, sinks)};
  require(qkv.size(1) == 1 && window >= 0,
          "a step takes one token of each sequence, and a window of 0 or more");
  const int64_t heads = int64_t(step.batch) * step.heads;
  step.positions = static_cast<int64_t*>(operand("positions", positions, qkv, step.batch, ScalarType::Long));
  step.counters = static_cast<unsigned*>(operand("counters", counters, qkv, heads, ScalarType::Int));
  step.scale = scale;
  step.window = std::min<int64_t>(window, step.capacity);
  Tensor out = empty_like(qkv, {step.batch, 1, step.heads * step.head_dim}, qkv.scalar_type());
  step.out = out.data_ptr();
  on_device(qkv, [&](const Card& card, void* stream) {
    step.splits = cuda::attention_splits(card, step, step.window);
    std::optional<Tensor> partials;
    if (step.splits > 1) {
      partials = empty_like(qkv, {heads, step.splits, partial_floats(step.head_dim)}, ScalarType::Float);
      step.partials = static_cast<float*>(partials->data_ptr());
    }
    cuda::run_attention(card, step, stream);
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CompositeExplicitAutograd, m) {
  m.impl("add_rms_norm", TORCH_BOX(&add_rms_norm));
  m.impl("gate", TORCH_BOX(&gate));
  m.impl("rotate_prompt", TORCH_BOX(&rotate_prompt));
  m.impl("attend_prompt", TORCH_BOX(&attend_prompt));
  m.impl("attend_step", TORCH_BOX(&attend_step));
}
#endif

#define TCGEN_CACHE                                                                                    \
  "Tensor(k!) keys, Tensor(v!) values, Tensor cos, Tensor sin, Tensor? q_norm, Tensor? k_norm, float " \
  "epsilon, Tensor? sinks"

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("add_rms_norm(Tensor x, Tensor(r!)? residual, Tensor weight, float epsilon) -> Tensor");
  m.def("gate(Tensor x, str activation) -> Tensor");
  m.def("rotate_prompt(Tensor(q!) qkv, " TCGEN_CACHE ") -> ()");
  m.def("attend_prompt(Tensor(q!) qkv, " TCGEN_CACHE ", float scale, int window) -> Tensor");
  m.def("attend_step(Tensor qkv, " TCGEN_CACHE
        ", Tensor positions, Tensor(c!) counters, float scale, int window) -> Tensor");
}

}  // namespace tcgen::bindings
