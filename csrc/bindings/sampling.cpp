// torch.ops.tcgen_ops.truncate, on the GPU. tcgen_ops/ops/sampling.py states what it computes.
#include "bindings/tensors.h"
#include "fused/truncation.h"

namespace tcgen::bindings {

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("truncate(Tensor scores, int top_k, float top_p) -> Tensor");
}

#ifdef TCGEN_WITH_CUDA
namespace {

Tensor truncate(Tensor scores, int64_t top_k, double top_p) {
  require(scores.dim() == 2 && scores.scalar_type() == ScalarType::Float && scores.size(0) <= kMaxExtent &&
              scores.size(1) <= 1 << cuda::kTokenBits,
          "the scores must be a float32 matrix of at most ", 1 << cuda::kTokenBits, " columns");
  require(top_k >= 0 && top_k <= scores.size(1) && top_p >= 0 && top_p <= 1,
          "top_k must be from 0 to the vocabulary's size and top_p from 0 to 1, got ", top_k, " and ", top_p);
  scores = as_contiguous(scores);
  Tensor out = empty_like(scores, scores.sizes(), ScalarType::Float);
  if (out.numel() == 0) return out;
  const DeviceGuard guard(scores.get_device_index());
  cuda::truncate({static_cast<const float*>(scores.data_ptr()), static_cast<float*>(out.data_ptr()),
                  int(scores.size(0)), int(scores.size(1)), int(top_k), top_p},
                 current_stream(scores));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CUDA, m) { m.impl("truncate", TORCH_BOX(&truncate)); }
#endif

}  // namespace tcgen::bindings
