// torch.ops.tcgen_ops.dequantize_fp8 and fp8_linear.
#include "bindings/tensors.h"
#include "gemm/fp8_weights.h"

namespace tcgen::bindings {
namespace {

Fp8Weights to_fp8_weights(const Tensor& codes, const Tensor& scales, int64_t block) {
  require(codes.dim() == 2 && codes.scalar_type() == ScalarType::Byte && codes.is_contiguous() &&
              is_aligned(codes.data_ptr()),
          "the codes must be a contiguous, aligned uint8 matrix");
  const int64_t n = codes.size(0), k = codes.size(1);
  require(n <= kMaxExtent && k <= kMaxInputs && block > 0 && block <= kMaxInputs, "a layer has at most ",
          kMaxInputs, " inputs and ", kMaxExtent, " outputs, and a positive block");
  require(scales.scalar_type() == ScalarType::Float && scales.is_contiguous() && same_device(scales, codes) &&
              scales.numel() == n * ceil_div(k, block),
          "the scales must be contiguous float32, one for each row and block, on the codes' device");
  return {static_cast<const uint8_t*>(codes.data_ptr()), static_cast<const float*>(scales.data_ptr()), int(n),
          int(k), int(block)};
}

Tensor dequantize_fp8(Tensor codes, Tensor scales, int64_t block, ScalarType type) {
  const Fp8Weights weights = to_fp8_weights(codes, scales, block);
  Tensor matrix = empty_like(codes, codes.sizes(), type);
  run_job(DequantizeFp8Job{weights, matrix.data_ptr(), to_dtype(type)}, codes);
  return matrix;
}

#ifdef TCGEN_WITH_CUDA
Tensor fp8_linear(Tensor x, Tensor codes, Tensor scales, int64_t block, std::optional<Tensor> bias) {
  const Fp8Weights weights = to_fp8_weights(codes, scales, block);
  require(weights.k > 0 && weights.k % Fp8Problem::kStepK == 0 && block % Fp8Problem::kStepK == 0,
          "the width and the block must be multiples of ", Fp8Problem::kStepK);
  std::vector<int64_t> sizes = x.sizes().vec();
  require(!sizes.empty() && sizes.back() == weights.k && same_device(x, codes), "the layer takes ", weights.k,
          " input features on its own device");
  const int64_t m = x.numel() / weights.k;
  require(m <= Fp8Problem::kMaxRows && x.scalar_type() != ScalarType::Float, "the kernel takes at most ",
          Fp8Problem::kMaxRows, " rows of 16 bits");
  if (bias) {
    require(bias->scalar_type() == x.scalar_type() && bias->numel() == weights.n && same_device(x, *bias),
            "the bias must have one value for each output, of the input's dtype and on its device");
    bias = as_contiguous(*bias);
  }
  sizes.back() = weights.n;
  Tensor out = empty_like(x, sizes, x.scalar_type());
  if (out.numel() == 0) return out;
  x = as_contiguous(x);
  if (!is_aligned(x.data_ptr())) x = torch::stable::clone(x);
  const DeviceGuard guard(x.get_device_index());
  cuda::run_fp8_weights({weights, x.data_ptr(), bias ? bias->data_ptr() : nullptr, out.data_ptr(),
                         to_dtype(x.scalar_type()), int(m)},
                        current_stream(x));
  return out;
}
#endif

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("dequantize_fp8(Tensor codes, Tensor scales, int block, ScalarType dtype) -> Tensor");
  m.def("fp8_linear(Tensor x, Tensor codes, Tensor scales, int block, Tensor? bias) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CPU, m) { m.impl("dequantize_fp8", TORCH_BOX(&dequantize_fp8)); }

#ifdef TCGEN_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CUDA, m) {
  m.impl("dequantize_fp8", TORCH_BOX(&dequantize_fp8));
  m.impl("fp8_linear", TORCH_BOX(&fp8_linear));
}
#endif

}  // namespace tcgen::bindings
