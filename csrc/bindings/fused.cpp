// The operators that run between a decoder's GEMMs; tcgen_ops/ops/fused.py describes them.
#include "bindings/fused.h"

namespace tcgen::bindings {

#ifdef TCGEN_WITH_CUDA
namespace {

Tensor add_rms_norm(Tensor x, std::optional<Tensor> residual, Tensor weight, double epsilon, bool plus_one,
                    std::optional<Tensor> inner_weight, double inner_epsilon) {
  const Prologue norm = to_norm(x, residual, weight, epsilon, plus_one, inner_weight, inner_epsilon);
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

Tensor adapt(Tensor y, Tensor x, std::vector<Tensor> a, std::vector<Tensor> b, std::vector<int64_t> firsts,
             std::vector<double> scales, std::string activation) {
  const int count = a.size(), parts = activation.empty() ? 1 : 2;
  require(count > 0 && count <= kMaxAdapters && b.size() == a.size() && firsts.size() == a.size() &&
              scales.size() == a.size(),
          "there must be 1 to ", kMaxAdapters,
          " adapters, each with two matrices, a first output and a scale");
  Rows rows = to_rows(y, parts);
  require(rows.count <= kMaxAdaptedRows, "adapters take at most ", kMaxAdaptedRows, " rows, got ",
          rows.count);
  const int inputs = to_rows(x).width;
  const bool fp32 = a[0].scalar_type() == ScalarType::Float;
  Adapted adapted{.count = count,
                  .fp32 = fp32,
                  .input = operand("the layers' input", x, y, int64_t(rows.count) * inputs),
                  .inputs = inputs,
                  .gate = parts == 2 ? to_activation(activation) : kNoActivation};
  for (int i = 0; i < count; ++i) {
    require(b[i].dim() == 2, "an adapter's b must be [outputs, rank]");
    const int64_t outputs = b[i].size(0), rank = b[i].size(1);
    require(rank > 0 && rank % 4 == 0 && rank <= 1 << 16, "a rank must be a multiple of 4 up to 2^16, got ",
            rank);
    require(
        firsts[i] >= 0 && firsts[i] % 8 == 0 && outputs % 8 == 0 && firsts[i] <= parts * rows.width - outputs,
        "an adapter's outputs must be whole eights among the layers'");
    const ScalarType type = fp32 ? ScalarType::Float : y.scalar_type();
    adapted.adapters[i] = {operand("an adapter's a", a[i], y, rank * inputs, type),
                           operand("an adapter's b", b[i], y, outputs * rank, type),
                           int(firsts[i]),
                           int(outputs),
                           int(rank),
                           adapted.ranks,
                           float(scales[i])};
    adapted.ranks += rank;
  }
  std::vector<int64_t> sizes = y.sizes().vec();
  sizes.back() = rows.width;
  Tensor out = empty_like(y, sizes, y.scalar_type()),
         reduced = empty_like(y, {rows.count, adapted.ranks}, ScalarType::Float);
  rows.out = out.data_ptr();
  adapted.reduced = static_cast<float*>(reduced.data_ptr());
  on_device(y, [&](const Card& card, void* stream) { cuda::run_adapters(card, adapted, rows, stream); });
  return out;
}

Heads to_heads(const Tensor& qkv, const Tensor& keys, const Tensor& values, const Tensor& cos,
               const Tensor& sin, const std::optional<Tensor>& q_norm, const std::optional<Tensor>& k_norm,
               double epsilon, bool plus_one, const std::optional<Tensor>& sinks, double softcap) {
  const Rows rows = to_rows(qkv);
  require(keys.dim() == 4 && qkv.dim() == 3 && qkv.size(0) == keys.size(0),
          "qkv must be [batch, tokens, features] and the cache [batch, heads, capacity, head_dim]");
  const int64_t kv_heads = keys.size(1), capacity = keys.size(2), dim = keys.size(3);
  require(dim == 64 || dim == 96 || dim == 128 || dim == 256,
          "a head must have 64, 96, 128 or 256 dimensions, got ", dim);
  const int64_t rotated = cos.dim() == 2 ? cos.size(1) : 0;
  require(rotated > 0 && rotated <= dim && rotated % 16 == 0,
          "cos must be [capacity, a multiple of 16 up to ", dim, "]");
  require(softcap >= 0, "the soft cap must be positive, or 0 for none");
  const int64_t heads = rows.width / dim - 2 * kv_heads;
  require(rows.width % dim == 0 && kv_heads > 0 && heads > 0 && heads % kv_heads == 0, rows.width,
          " features are not the queries, keys and values of ", kv_heads, " cached heads");
  require(qkv.size(1) <= capacity && capacity <= 1 << 24, "a cache of ", capacity, " tokens cannot take ",
          qkv.size(1), ", or exceeds 2^24");
  require(q_norm.has_value() == k_norm.has_value(), "queries and keys are both normalised, or neither");
  return {qkv.data_ptr(),
          operand("the keys", keys, qkv, keys.numel()),
          operand("the values", values, qkv, keys.numel()),
          operand("cos", cos, qkv, capacity * rotated),
          operand("sin", sin, qkv, capacity * rotated),
          q_norm ? operand("q_norm", *q_norm, qkv, dim) : nullptr,
          k_norm ? operand("k_norm", *k_norm, qkv, dim) : nullptr,
          float(epsilon),
          rows.dtype,
          int(keys.size(0)),
          int(heads),
          int(kv_heads),
          int(dim),
          int(capacity),
          int(rotated),
          plus_one,
          float(softcap),
          sinks ? operand("the sinks", *sinks, qkv, heads) : nullptr};
}

void rotate_prompt(Tensor qkv, Tensor keys, Tensor values, Tensor cos, Tensor sin,
                   std::optional<Tensor> q_norm, std::optional<Tensor> k_norm, double epsilon, bool plus_one,
                   std::optional<Tensor> sinks, double softcap) {
  const Heads heads =
      to_heads(qkv, keys, values, cos, sin, q_norm, k_norm, epsilon, plus_one, sinks, softcap);
  on_device(qkv, [&](const Card& card, void* stream) { cuda::run_rotary(card, heads, qkv.size(1), stream); });
}

Tensor attend_prompt(Tensor qkv, Tensor keys, Tensor values, Tensor cos, Tensor sin,
                     std::optional<Tensor> q_norm, std::optional<Tensor> k_norm, double epsilon,
                     bool plus_one, std::optional<Tensor> sinks, double softcap, double scale,
                     int64_t window) {
  const Heads heads =
      to_heads(qkv, keys, values, cos, sin, q_norm, k_norm, epsilon, plus_one, sinks, softcap);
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
                   std::optional<Tensor> q_norm, std::optional<Tensor> k_norm, double epsilon, bool plus_one,
                   std::optional<Tensor> sinks, double softcap, Tensor positions, Tensor counters,
                   double scale, int64_t window) {
  Step step{to_heads(qkv, keys, values, cos, sin, q_norm, k_norm, epsilon, plus_one, sinks, softcap)};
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
  m.impl("adapt", TORCH_BOX(&adapt));
  m.impl("rotate_prompt", TORCH_BOX(&rotate_prompt));
  m.impl("attend_prompt", TORCH_BOX(&attend_prompt));
  m.impl("attend_step", TORCH_BOX(&attend_step));
}
#endif

#define TCGEN_CACHE                                                                                    \
  "Tensor(k!) keys, Tensor(v!) values, Tensor cos, Tensor sin, Tensor? q_norm, Tensor? k_norm, float " \
  "epsilon, bool plus_one, Tensor? sinks, float softcap"

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("add_rms_norm(Tensor x, " TCGEN_NORM ") -> Tensor");
  m.def("gate(Tensor x, str activation) -> Tensor");
  m.def(
      "adapt(Tensor y, Tensor x, Tensor[] a, Tensor[] b, int[] firsts, float[] scales, str activation) -> "
      "Tensor");
  m.def("rotate_prompt(Tensor(q!) qkv, " TCGEN_CACHE ") -> ()");
  m.def("attend_prompt(Tensor(q!) qkv, " TCGEN_CACHE ", float scale, int window) -> Tensor");
  m.def("attend_step(Tensor qkv, " TCGEN_CACHE
        ", Tensor positions, Tensor(c!) counters, float scale, int window) -> Tensor");
}

}  // namespace tcgen::bindings
