// torch.ops.tcgen_ops.quantize and dequantize.
#include "bindings/tensors.h"

namespace tcgen::bindings {
namespace {

std::tuple<Tensor, Tensor> quantize(Tensor weight, std::optional<Tensor> global_scales) {
  require(weight.dim() == 2, "can only quantize a matrix, got ", weight.dim(), " dimensions");
  weight = as_contiguous(weight);
  QuantizeJob job{weight.data_ptr(), to_dtype(weight.scalar_type()), weight.size(0), weight.size(1)};
  if (global_scales) {
    require(global_scales->scalar_type() == ScalarType::Float && global_scales->numel() == job.n &&
                same_device(*global_scales, weight),
            "global_scales must be float32, one per row, on the weight's device");
    global_scales = as_contiguous(*global_scales);
    job.global_scales = static_cast<const float*>(global_scales->data_ptr());
  }
  const int64_t block = block_elems(global_scales ? Format::kNvfp4 : Format::kMxfp4);
  Tensor codes = empty_like(weight, {job.n, round_up(job.k, block) / 2}, ScalarType::Byte);
  Tensor scales = empty_like(weight, {job.n, ceil_div(job.k, block)}, ScalarType::Byte);
  job.codes = static_cast<uint8_t*>(codes.data_ptr());
  job.scales = static_cast<uint8_t*>(scales.data_ptr());
  run_job(job, weight);
  return {codes, scales};
}

Tensor dequantize(Tensor tiles, Tensor rows, int64_t n, int64_t k, ScalarType type) {
  const Weights weights = to_weights(tiles, rows, n, k);
  Tensor matrix = empty_like(tiles, {n, k}, type);
  run_job(DequantizeJob{weights, k, matrix.data_ptr(), to_dtype(type)}, tiles);
  return matrix;
}

void implement(auto& m) {
  m.impl("quantize", TORCH_BOX(&quantize));
  m.impl("dequantize", TORCH_BOX(&dequantize));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("quantize(Tensor weight, Tensor? global_scales) -> (Tensor, Tensor)");
  m.def(
      "dequantize(Tensor tiles, Tensor rows, int out_features, int in_features, ScalarType dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CPU, m) { implement(m); }
#ifdef TCGEN_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CUDA, m) { implement(m); }
#endif

}  // namespace tcgen::bindings
