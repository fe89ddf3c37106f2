#include "common/launch.cuh"
#include "dispatch/plan.h"

namespace tcgen::cuda {

void run(const Card&, const Plan& plan, const Problem&, void*, void*) {
  throw std::logic_error("tcgen_ops: this build lacks the kernel of plan " + plan.name());
}

}  // namespace tcgen::cuda
