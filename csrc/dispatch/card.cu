// Finds out what the current device is and which of the built code runs on it.
#include <algorithm>

#include "common/launch.cuh"
#include "dispatch/plan.h"

namespace tcgen::cuda {
namespace {

// Built for the same targets as the portable kernels, so the driver picks the same code for it.
__global__ void probe_kernel() {}

bool family_is_built(int sm, int code_sm) {
  bool built = sm < 89 ? code_sm / 10 == sm / 10 : sm == 89 && code_sm == 89;
#ifdef TCGEN_WITH_SM90
  built |= sm == 90;
#endif
#ifdef TCGEN_WITH_SM100
  built |= sm / 10 == 10;
#endif
#ifdef TCGEN_WITH_SM110
  built |= sm / 10 == 11;
#endif
#ifdef TCGEN_WITH_SM120
  built |= sm / 10 == 12;
#endif
  return built;
}

// Code compiled for an older card keeps to that card's shared memory, so it runs as it would there.
int smem_limit(int code_sm) {
  return (code_sm == 75 ? 64 : code_sm == 80 ? 163 : code_sm < 90 ? 99 : 227) * 1024;
}

}  // namespace

Card probe_card() {
  int device;
  check(cudaGetDevice(&device), "finding the device");
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device), "querying the card");
    return value;
  };
  cudaFuncAttributes probe;
  check(cudaFuncGetAttributes(&probe, probe_kernel), "loading the kernels");

  Card card{};
  card.sm = 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  card.code_sm = probe.ptxVersion;
  card.native = family_is_built(card.sm, card.code_sm);
  card.sms = attribute(cudaDevAttrMultiProcessorCount);
  card.smem_bytes = std::min(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), smem_limit(card.code_sm));
  card.memory_gb_per_s =
      attribute(cudaDevAttrMemoryClockRate) / 1000 * attribute(cudaDevAttrGlobalMemoryBusWidth) / 4000;
  constexpr int kIntegratedGbPerS = 273;  // of GB10 and Thor, in case an integrated card reports no clock
  if (!card.memory_gb_per_s) card.memory_gb_per_s = kIntegratedGbPerS;
  card.clock_mhz = attribute(cudaDevAttrClockRate) / 1000;
  card.cluster_sms[0] = card.sms;
  if (card.code_sm < 90) return card;

  raise_smem_limit<probe_kernel>();
  for (int size = 2; size <= kMaxCluster; ++size) {
    int clusters;
    with_config({.grid = dim3(size), .threads = 32, .smem_bytes = card.smem_bytes, .cluster = size},
                [&](const auto& config) {
                  // A part of a card may be too small for a size, which then stays at zero.
                  if (cudaOccupancyMaxActiveClusters(&clusters, probe_kernel, &config) != cudaSuccess)
                    clusters = 0, cudaGetLastError();
                });
    card.cluster_sms[size - 1] = clusters * size;
  }
  return card;
}

}  // namespace tcgen::cuda
