#include "cpu/linear_targets.h"

#ifdef __x86_64__
TCGEN_TARGET_BEGIN("avx512f,avx512bw")
#include "cpu/linear_avx512.h"
TCGEN_TARGET_END

void tcgen::cpu::linear_avx512(const Problem& problem, ParallelFor parallel_for) {
  run<Avx512>(problem, parallel_for);
}
#endif
