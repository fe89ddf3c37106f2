// torch.ops.tcgen_ops.quantize, round_coupled, dequantize, pack and unpack.
#include "bindings/tensors.h"
#include "quantize/repack.h"
#include "quantize/search.h"

namespace tcgen::bindings {
namespace {

// Makes `tensor` contiguous.
const float* floats(Tensor& tensor, const char* name, int64_t count, const Tensor& beside) {
  require(tensor.scalar_type() == ScalarType::Float && tensor.numel() == count && same_device(tensor, beside),
          name, " must be ", count, " float32 values on the weight's device");
  tensor = as_contiguous(tensor);
  return static_cast<const float*>(tensor.data_ptr());
}

std::tuple<Tensor, Tensor> quantize(Tensor weight, std::optional<Tensor> global_scales,
                                    std::optional<Tensor> column_weights) {
  require(weight.dim() == 2, "can only quantize a matrix, got ", weight.dim(), " dimensions");
  weight = as_contiguous(weight);
  QuantizeJob job{weight.data_ptr(), to_dtype(weight.scalar_type()), weight.size(0), weight.size(1)};
  if (global_scales) job.global_scales = floats(*global_scales, "global_scales", job.n, weight);
  const int64_t block = block_elems(global_scales ? Format::kNvfp4 : Format::kMxfp4);
  Tensor codes = empty_like(weight, {job.n, round_up(job.k, block) / 2}, ScalarType::Byte);
  Tensor scales = empty_like(weight, {job.n, ceil_div(job.k, block)}, ScalarType::Byte);
  job.codes = static_cast<uint8_t*>(codes.data_ptr());
  job.scales = static_cast<uint8_t*>(scales.data_ptr());
  if (column_weights) {
    run_job(SearchJob{job, floats(*column_weights, "column_weights", round_up(job.k, block), weight)},
            weight);
  } else {
    run_job(job, weight);
  }
  return {codes, scales};
}

std::tuple<Tensor, Tensor> round_coupled(Tensor targets, Tensor factor, std::optional<Tensor> global_scale) {
  const int64_t block = block_elems(global_scale ? Format::kNvfp4 : Format::kMxfp4);
  require(targets.dim() == 2, "targets must be a matrix");
  const int64_t n = targets.size(0);
  Tensor rounded = empty_like(targets, {n, block}, ScalarType::Float);
  Tensor scales = empty_like(targets, {n}, ScalarType::Byte);
  run_job(CoupledSearchJob{floats(targets, "targets", n * block, targets), n,
                           floats(factor, "factor", block * block, targets),
                           global_scale ? floats(*global_scale, "global_scale", 1, targets) : nullptr,
                           static_cast<float*>(rounded.data_ptr()), static_cast<uint8_t*>(scales.data_ptr())},
          targets);
  return {rounded, scales};
}

Tensor dequantize(Tensor tiles, Tensor rows, int64_t n, int64_t k, ScalarType type) {
  const Weights weights = to_weights(tiles, rows, n, k);
  Tensor matrix = empty_like(tiles, {n, k}, type);
  run_job(DequantizeJob{weights, k, matrix.data_ptr(), to_dtype(type)}, tiles);
  return matrix;
}

void repack(bool to_tiles, Tensor codes, Tensor scales, Tensor tiles, Tensor rows) {
  require(scales.dim() == 2 && codes.dim() == 2, "codes and scales must be matrices");
  const int64_t n = codes.size(0), k = 2 * codes.size(1), blocks = scales.size(1);
  const Format format = to_weights(tiles, rows, n, k).format;
  for (const Tensor& part : {codes, scales}) {
    require(part.scalar_type() == ScalarType::Byte && part.is_contiguous() && same_device(part, tiles) &&
                part.size(0) == n && k == blocks * block_elems(format),
            "codes and scales must be contiguous uint8 on the tiles' device, for whole blocks");
  }
  if (to_tiles && !is_aligned(codes.data_ptr())) codes = torch::stable::clone(codes);
  require(is_aligned(codes.data_ptr()), "the codes must be aligned");
  run_job(RepackJob{to_tiles, format, n, blocks, static_cast<uint64_t*>(codes.data_ptr()),
                    static_cast<uint8_t*>(scales.data_ptr()), static_cast<uint8_t*>(tiles.data_ptr()),
                    static_cast<RowInfo*>(rows.data_ptr())},
          tiles);
}

void pack(Tensor codes, Tensor scales, Tensor tiles, Tensor rows) {
  repack(true, codes, scales, tiles, rows);
}

void unpack(Tensor codes, Tensor scales, Tensor tiles, Tensor rows) {
  repack(false, codes, scales, tiles, rows);
}

void implement(auto& m) {
  m.impl("pack", TORCH_BOX(&pack));
  m.impl("unpack", TORCH_BOX(&unpack));
  m.impl("quantize", TORCH_BOX(&quantize));
  m.impl("round_coupled", TORCH_BOX(&round_coupled));
  m.impl("dequantize", TORCH_BOX(&dequantize));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("quantize(Tensor weight, Tensor? global_scales, Tensor? column_weights=None) -> (Tensor, Tensor)");
  m.def("pack(Tensor codes, Tensor scales, Tensor(t!) tiles, Tensor(r!) rows) -> ()");
  m.def("unpack(Tensor(c!) codes, Tensor(s!) scales, Tensor tiles, Tensor rows) -> ()");
  m.def("round_coupled(Tensor targets, Tensor factor, Tensor? global_scale) -> (Tensor, Tensor)");
  m.def(
      "dequantize(Tensor tiles, Tensor rows, int out_features, int in_features, ScalarType dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CPU, m) { implement(m); }
#ifdef TCGEN_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CUDA, m) { implement(m); }
#endif

}  // namespace tcgen::bindings
