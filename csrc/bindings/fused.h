// Checks for the operators that run between a decoder's GEMMs.
#pragma once

#include "bindings/cards.h"
#include "bindings/tensors.h"
#include "fused/kernels.h"

namespace tcgen::bindings {

// The data of `tensor`, which holds `count` values of `type` where `x` lives.
inline void* operand(const char* name, const Tensor& tensor, const Tensor& x, int64_t count,
                     std::optional<ScalarType> type = {}) {
  require(tensor.scalar_type() == type.value_or(x.scalar_type()) && tensor.numel() == count, name,
          " must hold ", count, " values of ", type.value_or(x.scalar_type()), ", got ", tensor.numel(),
          " of ", tensor.scalar_type());
  require(same_device(tensor, x) && tensor.is_contiguous() && is_aligned(tensor.data_ptr()), name,
          " must be contiguous, 16-byte aligned and on the input's device");
  return tensor.data_ptr();
}

// Without the output. Each row of `x` holds `parts` runs of the output's width.
inline Rows to_rows(const Tensor& x, int parts = 1) {
  const int64_t length = x.dim() ? x.size(x.dim() - 1) : 0, width = length / parts;
  require(length > 0 && length % (8 * parts) == 0 && width <= 1 << 24,
          "the input's last dimension must be a multiple of ", 8 * parts, " up to 2^24, got ", length);
  require(x.numel() / length <= kMaxExtent, "the input has more than ", kMaxExtent, " rows");
  const Dtype dtype = to_dtype(x.scalar_type());
  require(dtype != Dtype::kFp32, "the fused kernels take bfloat16 or float16");
  return {operand("the input", x, x, x.numel()), nullptr, dtype, int(x.numel() / length), int(width)};
}

inline Prologue to_norm(const Tensor& x, const std::optional<Tensor>& residual, const Tensor& weight,
                        double epsilon, bool plus_one = false, const std::optional<Tensor>& inner_weight = {},
                        double inner_epsilon = 0) {
  const int width = to_rows(x).width, limit = plus_one || inner_weight ? kMaxGeneralRow : kMaxHeldRow;
  require(width <= limit, "this norm's row has at most ", limit, " values, got ", width);
  require(residual || !inner_weight, "an inner norm needs a residual");
  return {operand("the norm's weight", weight, x, width),
          float(epsilon),
          residual ? operand("the residual", *residual, x, x.numel()) : nullptr,
          plus_one,
          inner_weight ? operand("the inner norm's weight", *inner_weight, x, width) : nullptr,
          float(inner_epsilon)};
}

#define TCGEN_NORM                                                                                  \
  "Tensor(r!)? residual, Tensor weight, float epsilon, bool plus_one, Tensor? inner_weight, float " \
  "inner_epsilon"

inline Activation to_activation(const std::string& name) {
  if (name == "silu") return kSilu;
  if (name == "gelu") return kGelu;
  require(name == "gelu_tanh", "the activation must be silu, gelu or gelu_tanh, got ", name);
  return kGeluTanh;
}

#ifdef TCGEN_WITH_CUDA
// Calls launch(card, stream) on the device of `x`, unless that is empty.
template <class Launch>
void on_device(const Tensor& x, Launch launch) {
  if (x.numel() == 0) return;
  require(x.is_cuda(), "the fused kernels take CUDA tensors");
  const DeviceGuard guard(x.get_device_index());
  launch(card_of(x.get_device_index()), current_stream(x));
}
#endif

}  // namespace tcgen::bindings
