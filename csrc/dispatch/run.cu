#include <stdexcept>

#include "common/chain.cuh"
#include "gemm/kernels.h"

namespace tcgen::cuda {
namespace {

void run_kernel(const Call& call) {
  const Plan& plan = call.plan;
  switch (plan.kernel) {
    case Kernel::kSkinny:
      return run_skinny(call);
    case Kernel::kTiled:
    case Kernel::kTiledFp8:
      return run_tiled(call);
#ifdef TCGEN_WITH_SM90
    case Kernel::kStream:
      return run_stream(call);
    case Kernel::kWgmma:
    case Kernel::kWgmmaFp8:
      return run_wgmma(call);
#endif
#if defined(TCGEN_WITH_SM100) || defined(TCGEN_WITH_SM110)
    case Kernel::kTcgen05:
      return run_tcgen05(call);
#endif
#ifdef TCGEN_WITH_SM120
    case Kernel::kMmaFp4:
      return run_mma_fp4(call);
#endif
    default:
      throw std::logic_error("tcgen_ops: this build lacks the kernel of plan " + plan.name());
  }
}

}  // namespace

void run(const Card& card, const Plan& plan, const Problem& problem, void* scratch, void* stream,
         const Prologue* prologue) {
  const Link link(stream);  // also gives a new thread the context that encoding a tensor map needs
  run_kernel({card, plan, problem, scratch, stream, link.weights_ready(), link.follows_gemm(),
              link.follows_crowd(), prologue});
  link.close(problem.out, ceil_div(problem.weights.n, plan.rows) * plan.split_k > card.sms);
}

}  // namespace tcgen::cuda
