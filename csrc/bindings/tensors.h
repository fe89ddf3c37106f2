// What all bindings need: checked views of torch tensors, and the current stream and threads.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <functional>
#include <limits>
#include <sstream>
#include <stdexcept>

#include "common/problem.h"
#include "quantize/convert.h"

namespace tcgen::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::accelerator::DeviceGuard;

// Leaves room for the padding of tiles in 32-bit indices.
inline constexpr int64_t kMaxExtent = std::numeric_limits<int>::max() - 1024;
// Keeps the bytes of one group of rows within 32 bits.
inline constexpr int64_t kMaxInputs = 1 << 26;

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) [[likely]]
    return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline Dtype to_dtype(ScalarType type) {
  if (type == ScalarType::BFloat16) return Dtype::kBf16;
  if (type == ScalarType::Half) return Dtype::kFp16;
  require(type == ScalarType::Float, "the kernels take bfloat16, float16 or float32, got ", type);
  return Dtype::kFp32;
}

inline bool same_device(const Tensor& a, const Tensor& b) {
  return a.is_cuda() == b.is_cuda() && a.get_device_index() == b.get_device_index();
}

inline bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

// Runs a call that can fail only for want of memory. The stable ABI drops the cause, so this states it, in
// torch's words, which other libraries look for. tcgen_ops/ops/library.py restores the exception's type.
template <class Make>
Tensor allocating(const Tensor& beside, Make make) {
  try {
    return make();
  } catch (const std::runtime_error&) {
    throw std::runtime_error(std::string(beside.is_cuda() ? "CUDA" : "CPU") +
                             " out of memory. tcgen_ops could not allocate a tensor.");
  }
}

inline Tensor empty_like(const Tensor& tensor, torch::headeronly::IntHeaderOnlyArrayRef sizes,
                         ScalarType type) {
  return allocating(tensor, [&] { return torch::stable::empty(sizes, type, std::nullopt, tensor.device()); });
}

inline Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor
                                : allocating(tensor, [&] { return torch::stable::contiguous(tensor); });
}

// `experts` is the length of the leading dimension of stacked weights, or 0 if there is none.
inline Weights to_weights(const Tensor& tiles, const Tensor& rows, int64_t n, int64_t k,
                          int64_t experts = 0) {
  require(n >= 0 && k >= 0 && n <= kMaxExtent && k <= kMaxInputs, "a layer has at most ", kMaxInputs,
          " inputs and ", kMaxExtent, " outputs, got ", k, " and ", n);
  const auto sizes = tiles.sizes();
  const size_t first = experts > 0;
  require(sizes.size() == first + 3 && tiles.scalar_type() == ScalarType::Byte && tiles.is_contiguous() &&
              is_aligned(tiles.data_ptr()),
          "the weights must be contiguous, aligned uint8 tiles");
  const Format format = sizes.back() == tile_bytes(Format::kNvfp4) ? Format::kNvfp4 : Format::kMxfp4;
  const Weights weights{static_cast<const uint8_t*>(tiles.data_ptr()),
                        static_cast<const RowInfo*>(rows.data_ptr()), format, int(n),
                        int(ceil_div(k, kTileK))};
  require(sizes[first] == weights.groups() && sizes[first + 1] == weights.k_tiles &&
              sizes.back() == tile_bytes(format) && (!experts || sizes[0] == experts),
          "the tiles are not those of a [", n, ", ", k, "] matrix");
  require(rows.scalar_type() == ScalarType::Int && rows.is_contiguous() && is_aligned(rows.data_ptr()) &&
              rows.numel() == std::max<int64_t>(experts, 1) * weights.groups() * kGroupRows * 2 &&
              same_device(rows, tiles),
          "the row table does not belong to these tiles");
  return weights;
}

// The library links to a CPU-only torch, so this one function is found in the CUDA build that is running.
inline void* current_stream(const Tensor& tensor) {
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    require(symbol, "tcgen_ops's GPU kernels need a CUDA build of torch");
    return reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(symbol);
  }();
  void* stream;
  require(get_stream(tensor.get_device_index(), &stream) == AOTI_TORCH_SUCCESS, "cannot get the CUDA stream");
  return stream;
}

inline void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& body) {
  torch::stable::parallel_for(0, count, 1, body);
}

// Runs a job of quantize/convert.h where `tensor` lives.
template <class Job>
void run_job(const Job& job, [[maybe_unused]] const Tensor& tensor) {
  if (job.count() == 0) return;
#ifdef TCGEN_WITH_CUDA
  if (tensor.is_cuda()) {
    const DeviceGuard guard(tensor.get_device_index());
    return cuda::run(job, current_stream(tensor));
  }
#endif
  parallel_for(job.count(), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) job(index);
  });
}

}  // namespace tcgen::bindings
