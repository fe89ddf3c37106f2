// The CPU kernels. They see no torch type: threads come in as a callback.
#pragma once

#include <cstdint>
#include <functional>

#include "common/problem.h"

namespace tcgen::cpu {

// Runs body(begin, end) over a partition of [0, count).
using ParallelFor = void (*)(int64_t count, const std::function<void(int64_t, int64_t)>& body);

// The one that `linear` uses: the best this CPU has, or what the variable TCGEN_CPU_ISA names.
const char* instruction_set();

void linear(const Problem& problem, ParallelFor parallel_for);

}  // namespace tcgen::cpu
