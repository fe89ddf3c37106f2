// Chooses the instruction set.
#include "cpu/linear.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/linear_targets.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tcgen::cpu {
namespace {

struct Target {
  const char* name;
  void (*linear)(const Problem&, ParallelFor);
};

#ifdef __x86_64__
bool may_use_amx() {
#ifdef __linux__
  constexpr unsigned kBf16AndTiles = 1u << 22 | 1u << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

// Slowest first.
std::vector<Target> supported_targets() {
  std::vector<Target> targets{{"portable", linear_portable}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return targets;
  targets.push_back({"avx2", linear_avx2});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return targets;
  targets.push_back({"avx512", linear_avx512});
  if (!__builtin_cpu_supports("avx512bf16")) return targets;
  // On Intel cores a bf16 dot product takes as long as the two fp32 multiply-adds it replaces, or longer.
  targets.insert(targets.end() - (__builtin_cpu_is("intel") ? 1 : 0), {"avx512_bf16", linear_avx512_bf16});
  if (may_use_amx()) targets.push_back({"amx", linear_amx});
#endif
  return targets;
}

const Target& chosen_target() {
  static const std::vector<Target> targets = supported_targets();
  const char* asked = std::getenv("TCGEN_CPU_ISA");
  if (!asked || !*asked) return targets.back();
  std::string names;
  for (const Target& target : targets) {
    if (std::string_view(target.name) == asked) return target;
    names += (names.empty() ? "" : ", ") + std::string(target.name);
  }
  throw std::runtime_error("TCGEN_CPU_ISA is '" + std::string(asked) + "', but this CPU has only: " + names);
}

}  // namespace

float* scratch(size_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * 16 < floats) lines.resize(ceil_div(floats, 16));
  return reinterpret_cast<float*>(lines.data());
}

const char* instruction_set() { return chosen_target().name; }

void linear(const Problem& problem, ParallelFor parallel_for) {
  if (problem.m > 0 && problem.weights.n > 0) chosen_target().linear(problem, parallel_for);
}

}  // namespace tcgen::cpu
