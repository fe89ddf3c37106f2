#include <stdexcept>

#include "common/launch.cuh"
#include "gemm/kernels.h"

namespace tcgen::cuda {
namespace {

// The one graph node after which the next work on a stream would be captured, if there is just one.
struct CaptureTail {
  bool capturing;
  unsigned long long capture = 0;
  cudaGraphNode_t node = nullptr;

  explicit CaptureTail(void* stream) {
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t* nodes;
    const cudaGraphEdgeData* edges;
    size_t count;
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &capture, nullptr, &nodes,
                                   &edges, &count),
          "querying the stream");
    capturing = status == cudaStreamCaptureStatusActive;
    if (capturing && count == 1) node = nodes[0];
  }

  bool operator==(const CaptureTail&) const = default;
};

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

// Weights may be read early only if no kernel that can still be running writes them. That is certain when the
// previous kernel is one of these GEMMs: they write no weights, and release their successor only once all
// before them has ended. Only a graph under capture tells what the previous kernel is; elsewhere the host is
// too slow for it to matter.
void run(const Card& card, const Plan& plan, const Problem& problem, void* scratch, void* stream) {
  thread_local std::optional<CaptureTail> last_gemm;
  const CaptureTail tail(stream);  // also gives a new thread the context that encoding a tensor map needs
  run_kernel({card, plan, problem, scratch, stream, tail.node && tail == last_gemm});
  if (tail.capturing) last_gemm = CaptureTail(stream);
}

}  // namespace tcgen::cuda
