// Choosing a kernel and its tiling: pure functions of a card's facts and a shape.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "common/problem.h"

namespace tcgen {

inline constexpr int kMaxCluster = 8;

struct Card {
  int sm;       // compute capability, as 90 for 9.0
  int code_sm;  // what the portable kernels that run on it were compiled for; lower if it was left out
  bool native;  // the build holds the kernels of this card's own family
  int sms;
  int smem_bytes;  // per CTA
  int memory_gb_per_s;
  int clock_mhz;
  // How many SMs can be busy at once in clusters of 1, 2, ... CTAs, since a cluster cannot span GPCs.
  std::array<int, kMaxCluster> cluster_sms;
  bool trusts_fp4;  // the FP4 x FP4 kernels passed their first-use check (tcgen_ops/ops/first_use.py)

  bool operator==(const Card&) const = default;
};

struct Shape {
  Format format;
  Dtype dtype;
  int activation_bits;  // the floor
  int m, n, k;
  int experts = 0;  // 0 unless the problem is grouped
  bool gated = false;

  int k_tiles() const { return ceil_div(k, kTileK); }
  bool operator==(const Shape&) const = default;
};

enum class Kernel { kSkinny, kStream, kTiled, kTiledFp8, kWgmma, kWgmmaFp8, kTcgen05, kMmaFp4 };

struct KernelInfo {
  const char* name;
  int activation_bits;
};

inline constexpr KernelInfo kKernels[] = {
    {"mma_skinny", 16}, {"mma_stream", 16}, {"mma", 16},    {"mma_fp8", 8},
    {"wgmma", 16},      {"wgmma_fp8", 8},   {"tcgen05", 4}, {"mma_fp4", 4},
};

constexpr const KernelInfo& info(Kernel kernel) { return kKernels[int(kernel)]; }

struct Plan {
  Kernel kernel;
  int rows;           // weight rows in a CTA's tile
  int tokens;         // input rows in a CTA's tile
  int split_k = 1;    // CTAs that share a tile's K
  int multicast = 1;  // CTAs that share one load of an operand
  int stages = 1;
  int64_t scratch_bytes = 0;
  int ways = 1;            // warps or warpgroups of a CTA that share a tile's K
  int k_parts = 1;         // pieces of K that are added up through scratch memory (gemm/parts.cuh)
  float microseconds = 0;  // the cost model's estimate

  // Identifies the plan among a shape's candidates, as in "wgmma 128x256 k1 w1 c2 s5", with " p4" after it
  // for k_parts.
  std::string name() const;
};

using Offer = std::function<void(const Plan&)>;

// Offers every plan that can run `shape` on `card`.
void candidates(const Card& card, const Shape& shape, const Offer& offer);

// The candidate with the least estimated time; none if the card has no kernel for the dtype.
std::optional<Plan> choose(const Card& card, const Shape& shape);

struct Prologue;

namespace cuda {

// The facts of the current device.
Card probe_card();

void run(const Card& card, const Plan& plan, const Problem& problem, void* scratch, void* stream,
         const Prologue* prologue = nullptr);

}  // namespace cuda
}  // namespace tcgen
