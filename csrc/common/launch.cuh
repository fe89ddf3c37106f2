// Launching kernels from the host. Every failure becomes an exception.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/problem.h"

namespace tcgen::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("tcgen_ops: ") + doing + " failed: " + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver) message += ". Update the NVIDIA driver to 580 or newer.";
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message += ". Reinstall tcgen_ops on this machine, or with this card in TORCH_CUDA_ARCH_LIST.";
  }
  throw std::runtime_error(message);
}

inline constexpr int kMaxDevices = 64;

struct Launch {
  dim3 grid;
  int threads;
  int smem_bytes = 0;
  int cluster = 1;       // CTAs along x
  bool overlap = false;  // may start before the previous kernel ends; it must call griddepcontrol_wait()
  void* stream;
};

// Lets kKernel use all the shared memory of the current device, and share an SM with a kernel that does.
template <auto kKernel>
void raise_smem_limit() {
  static std::atomic<bool> raised[kMaxDevices];
  int device, limit;
  check(cudaGetDevice(&device), "finding the device");
  if (raised[device].load(std::memory_order_acquire)) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kKernel), "loading a kernel");
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "querying the card");
  limit -= attributes.sharedSizeBytes;
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "loading a kernel");
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "loading a kernel");
  raised[device].store(true, std::memory_order_release);
}

// Calls use(config) with the runtime's form of `launch`.
template <class Use>
void with_config(const Launch& launch, Use use) {
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (launch.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(launch.cluster), 1, 1};
  }
  if (launch.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  use(cudaLaunchConfig_t{launch.grid, dim3(launch.threads), size_t(launch.smem_bytes),
                         static_cast<cudaStream_t>(launch.stream), attributes, count});
}

template <auto kKernel, class... Args>
void launch(const Launch& how, const Args&... args) {
  if (how.smem_bytes > 48 * 1024) raise_smem_limit<kKernel>();
  with_config(how, [&](const cudaLaunchConfig_t& config) {
    check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
  });
}

// Turns a run-time value into a template argument: calls use(std::integral_constant) for the matching option.
template <auto... kOptions, class Value, class Use>
void select(Value value, Use use) {
  const bool found = ((value == kOptions && (use(std::integral_constant<Value, kOptions>{}), true)) || ...);
  if (!found) throw std::logic_error("tcgen_ops: the plan names a kernel variant that does not exist");
}

template <class Use>
void select_format(Format format, Use use) {
  select<Format::kNvfp4, Format::kMxfp4>(format, use);
}

template <class Use>
void select_dtype(Dtype dtype, Use use) {
  select<Dtype::kBf16, Dtype::kFp16>(dtype, use);
}

}  // namespace tcgen::cuda
