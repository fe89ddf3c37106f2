#include <stdexcept>

#include "gemm/kernels.h"

namespace tcgen::cuda {

void run(const Card& card, const Plan& plan, const Problem& problem, void* scratch, void* stream) {
  const Call call{card, plan, problem, scratch, stream};
  switch (plan.kernel) {
    case Kernel::kSkinny:
      return run_skinny(call);
    case Kernel::kTiled:
    case Kernel::kTiledFp8:
      return run_tiled(call);
#ifdef TCGEN_WITH_SM90
    case Kernel::kWgmma:
    case Kernel::kWgmmaFp8:
      return run_wgmma(call);
#endif
    default:
      throw std::logic_error("tcgen_ops: this build lacks the kernel of plan " + plan.name());
  }
}

}  // namespace tcgen::cuda
