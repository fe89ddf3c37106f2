// A mixture of experts for the few tokens of a decoding step; tcgen_ops/ops/mixture.py describes the
// operators.
#include "bindings/fused.h"

namespace tcgen::bindings {

#ifdef TCGEN_WITH_CUDA
namespace {

void require_few(const Rows& rows, int64_t experts) {
  require(rows.count > 0 && rows.count <= kMaxRoutedTokens && experts > 0 && experts <= kMaxRoutedExperts,
          "the kernels route 1 to ", kMaxRoutedTokens, " tokens among 1 to ", kMaxRoutedExperts, " experts");
}

Scores to_scores(const Tensor& x, const Tensor& logits, int64_t top_k, bool normalize, int max_top_k) {
  const Rows rows = to_rows(x);
  const int64_t experts = logits.dim() ? logits.size(logits.dim() - 1) : 0;
  require_few(rows, experts);
  require(top_k > 0 && top_k <= std::min<int64_t>(experts, max_top_k), "the kernel chooses 1 to ", max_top_k,
          " experts, and no more than there are; got ", top_k, " of ", experts);
  return {operand("the logits", logits, x, rows.count * experts), rows.count, int(experts), int(top_k),
          normalize};
}

std::tuple<Tensor, Tensor> score_experts(Tensor x, Tensor norm_weight, double epsilon, Tensor weight,
                                         std::optional<Tensor> bias) {
  Rows rows = to_rows(x);
  const int64_t experts = weight.dim() == 2 ? weight.size(0) : 0;
  require_few(rows, experts);
  require(rows.width <= kMaxScoredRow, "a scored row has at most ", kMaxScoredRow, " values, got ",
          rows.width);
  Tensor normalized = empty_like(x, x.sizes(), x.scalar_type()),
         logits = empty_like(x, {rows.count, experts}, x.scalar_type());
  rows.out = normalized.data_ptr();
  const Router router{
      to_norm(x, {}, norm_weight, epsilon), operand("the router's weight", weight, x, experts * rows.width),
      bias ? operand("the router's bias", *bias, x, experts) : nullptr, logits.data_ptr(), int(experts)};
  on_device(x, [&](const Card& card, void* stream) { cuda::run_router(card, router, rows, stream); });
  return {normalized, logits};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> choose_experts(Tensor x, Tensor logits, int64_t top_k,
                                                          bool normalize) {
  Rows rows = to_rows(x);
  const Scores scores = to_scores(x, logits, top_k, normalize, kMaxTopK);
  Tensor by_expert = empty_like(x, {rows.count * top_k, rows.width}, x.scalar_type()),
         offsets = empty_like(x, {scores.experts + 1}, ScalarType::Int),
         places = empty_like(x, {rows.count, top_k}, ScalarType::Int),
         weights = empty_like(x, {rows.count, top_k}, x.scalar_type());
  rows.out = by_expert.data_ptr();
  const Sorted sorted{static_cast<int*>(offsets.data_ptr()), static_cast<int*>(places.data_ptr()),
                      weights.data_ptr()};
  on_device(x,
            [&](const Card& card, void* stream) { cuda::run_sorting(card, scores, rows, sorted, stream); });
  return {by_expert, offsets, places, weights};
}

// `n` outputs of each expert, for the rows of `x`.
Problem to_layer(const Tensor& x, const Tensor& tiles, const Tensor& table, const std::optional<Tensor>& bias,
                 int experts, int64_t n, void* out) {
  const Rows rows = to_rows(x);
  require(same_device(x, tiles), "the input and the experts' weights are on different devices");
  return {.weights = to_weights(tiles, table, n, rows.width, experts),
          .x = rows.x,
          .x_stride = rows.width,
          .bias = bias ? operand("the experts' bias", *bias, x, experts * n) : nullptr,
          .out = out,
          .dtype = rows.dtype,
          .m = rows.count,
          .k = rows.width,
          .experts = experts};
}

void add_experts(Tensor total, Tensor x, Tensor logits, int64_t top_k, bool normalize, Tensor up_tiles,
                 Tensor up_rows, std::optional<Tensor> up_bias, Tensor down_tiles, Tensor down_rows,
                 std::optional<Tensor> down_bias, int64_t inner, std::string activation, double alpha,
                 double limit) {
  const Scores scores = to_scores(x, logits, top_k, normalize, kMaxMixedExperts);
  require(inner > 0 && inner % 16 == 0 && inner <= kMaxInputs,
          "an expert's inner width must be a multiple of 16, got ", inner);
  Tensor hidden = empty_like(x, {scores.tokens * top_k, inner}, x.scalar_type());
  const Problem up = to_layer(x, up_tiles, up_rows, up_bias, scores.experts, 2 * inner, hidden.data_ptr()),
                down = to_layer(hidden, down_tiles, down_rows, down_bias, scores.experts, up.k,
                                operand("the total", total, x, x.numel()));
  require(up.weights.format == down.weights.format, "the experts' two layers must have one format");
  const Activation gate = activation == "clamped" ? kNoActivation : to_activation(activation);
  on_device(x, [&](const Card& card, void* stream) {
    cuda::run_mixture(card, {scores, up, down, gate, float(alpha), float(limit)}, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CompositeExplicitAutograd, m) {
  m.impl("score_experts", TORCH_BOX(&score_experts));
  m.impl("choose_experts", TORCH_BOX(&choose_experts));
  m.impl("add_experts", TORCH_BOX(&add_experts));
}
#endif

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def(
      "score_experts(Tensor x, Tensor norm_weight, float epsilon, Tensor weight, Tensor? bias) -> (Tensor, "
      "Tensor)");
  m.def(
      "choose_experts(Tensor x, Tensor logits, int top_k, bool normalize) -> (Tensor, Tensor, Tensor, "
      "Tensor)");
  m.def(
      "add_experts(Tensor(t!) total, Tensor x, Tensor logits, int top_k, bool normalize, Tensor up_tiles, "
      "Tensor up_rows, Tensor? up_bias, Tensor down_tiles, Tensor down_rows, Tensor? down_bias, int inner, "
      "str activation, float alpha, float limit) -> ()");
}

}  // namespace tcgen::bindings
