// What a kernel may do before griddepcontrol.wait, given what was launched before it.
//
// None of our kernels writes weights, and none writes anything before its own wait. A GEMM releases its
// successor only after its wait. Any other kernel of ours does so too, unless it follows a GEMM. So
//   - after any kernel of ours, only kernels of ours can still be running, and weights can be read;
//   - after a GEMM, nothing else can still be running, and all but its output can be read.
// Only a graph under capture tells what the previous kernel is; elsewhere the host is too slow for it to
// matter.
#pragma once

#include "common/launch.cuh"

namespace tcgen::cuda {

// Make one before launching, and close it afterwards.
class Link {
 public:
  explicit Link(void* stream) : stream_(stream), tail_(find_tail(stream)) {}

  bool weights_ready() const { return tail_.node && tail_ == last().tail; }

  bool follows_gemm_of(const void* output) const { return weights_ready() && last().gemm_output == output; }

  bool follows_gemm() const { return weights_ready() && last().gemm_output; }

  bool follows_crowd() const { return weights_ready() && last().crowds; }

  // `crowds`: an SM may hold several of the kernel's CTAs.
  void close(const void* gemm_output = nullptr, bool crowds = true) const {
    if (tail_.capturing) last() = {find_tail(stream_), gemm_output, crowds};
  }

 private:
  // The one graph node after which the next work on a stream would be captured, if there is just one.
  struct Tail {
    bool capturing;
    unsigned long long capture;
    cudaGraphNode_t node;

    bool operator==(const Tail&) const = default;
  };

  struct Last {
    Tail tail;
    const void* gemm_output;
    bool crowds;
  };

  static Tail find_tail(void* stream) {
    cudaStreamCaptureStatus status;
    unsigned long long capture = 0;
    const cudaGraphNode_t* nodes;
    const cudaGraphEdgeData* edges;
    size_t count;
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &capture, nullptr, &nodes,
                                   &edges, &count),
          "querying the stream");
    const bool capturing = status == cudaStreamCaptureStatusActive;
    return {capturing, capture, capturing && count == 1 ? nodes[0] : nullptr};
  }

  static Last& last() {
    thread_local Last last{};
    return last;
  }

  void* stream_;
  Tail tail_;
};

}  // namespace tcgen::cuda
