// Launches through the product's own code, with the status in argv[1] as the runtime's answer. Needs no GPU.
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "common/launch.cuh"

static cudaError_t answer, pending;

extern "C" cudaError_t __wrap_cudaLaunchKernelExC() { return pending = answer; }
extern "C" cudaError_t __wrap_cudaGetLastError() { return std::exchange(pending, cudaSuccess); }

__global__ void kernel(int) {}

int main(int, char** argv) {
  answer = cudaError_t(std::atoi(argv[1]));
  try {
    tcgen::cuda::launch<kernel>({.grid = dim3(1), .threads = 32}, 0);
  } catch (const std::runtime_error& error) {
    std::printf("%s", error.what());
  }
  return pending;
}
