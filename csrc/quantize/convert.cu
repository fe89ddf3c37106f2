#include "common/launch.cuh"
#include "gemm/fp8_weights.h"
#include "quantize/convert.h"
#include "quantize/repack.h"
#include "quantize/search.h"

namespace tcgen::cuda {
namespace {

constexpr int kThreads = 256;

template <class Job>
__global__ void __launch_bounds__(kThreads) job_kernel(Job job) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index < job.count()) job(index);
}

}  // namespace

template <class Job>
void run(const Job& job, void* stream) {
  launch<job_kernel<Job>>(
      {.grid = dim3(ceil_div(job.count(), kThreads)), .threads = kThreads, .stream = stream}, job);
}

template void run(const QuantizeJob&, void*);
template void run(const DequantizeJob&, void*);
template void run(const DequantizeFp8Job&, void*);
template void run(const RepackJob&, void*);
template void run(const SearchJob&, void*);
template void run(const CoupledSearchJob&, void*);

}  // namespace tcgen::cuda
