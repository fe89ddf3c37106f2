// torch.ops.tcgen_ops.route and combine, on the GPU. tcgen_ops/ops/grouped.py defines what they compute.
#include "fused/routing.h"

#include "bindings/cards.h"
#include "bindings/tensors.h"

namespace tcgen::bindings {

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("route(Tensor chosen, int experts) -> (Tensor, Tensor, Tensor)");
  m.def("combine(Tensor rows, Tensor places, Tensor weights) -> Tensor");
}

#ifdef TCGEN_WITH_CUDA
namespace {

int* ints(const Tensor& tensor) { return static_cast<int*>(tensor.data_ptr()); }

bool overlaps(const Tensor& tensor) { return card_of(tensor.get_device_index()).code_sm >= 90; }

std::tuple<Tensor, Tensor, Tensor> route(Tensor chosen, int64_t experts) {
  require(chosen.dim() == 2 && chosen.scalar_type() == ScalarType::Long,
          "the chosen experts must be int64 [tokens, k]");
  require(experts > 0 && std::max(experts, chosen.numel()) <= kMaxExtent, "cannot route ", chosen.numel(),
          " choices among ", experts, " experts");
  chosen = as_contiguous(chosen);
  Tensor offsets = empty_like(chosen, {experts + 1}, ScalarType::Int);
  Tensor tokens = empty_like(chosen, {chosen.numel()}, ScalarType::Int);
  Tensor places = empty_like(chosen, chosen.sizes(), ScalarType::Int);
  const DeviceGuard guard(chosen.get_device_index());
  cuda::route({static_cast<const int64_t*>(chosen.data_ptr()), int(chosen.numel()), int(chosen.size(1)),
               int(experts), ints(offsets), ints(tokens), ints(places)},
              overlaps(chosen), current_stream(chosen));
  return {offsets, tokens, places};
}

Tensor combine(Tensor rows, Tensor places, Tensor weights) {
  rows = as_contiguous(rows), places = as_contiguous(places), weights = as_contiguous(weights);
  const Dtype dtype = to_dtype(rows.scalar_type());
  require(rows.dim() == 2 && dtype != Dtype::kFp32 && rows.size(1) % 8 == 0 && is_aligned(rows.data_ptr()),
          "the rows must be an aligned 16-bit matrix whose width is a multiple of 8");
  require(places.dim() == 2 && places.scalar_type() == ScalarType::Int && places.numel() == rows.size(0) &&
              weights.sizes().equals(places.sizes()) && same_device(rows, places) &&
              same_device(rows, weights),
          "places (int32) and weights must be [tokens, k], one for each row, on the rows' device");
  Tensor out = empty_like(rows, {places.size(0), rows.size(1)}, rows.scalar_type());
  if (out.numel() == 0) return out;
  const DeviceGuard guard(rows.get_device_index());
  cuda::combine(
      card_of(rows.get_device_index()),
      {rows.data_ptr(), ints(places), weights.data_ptr(), out.data_ptr(), dtype,
       to_dtype(weights.scalar_type()), int(places.size(0)), int(places.size(1)), int(rows.size(1))},
      current_stream(rows));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CUDA, m) {
  m.impl("route", TORCH_BOX(&route));
  m.impl("combine", TORCH_BOX(&combine));
}
#endif

}  // namespace tcgen::bindings
