// A ring of shared-memory stages between producers and consumers.
#pragma once

#include "ptx/sync.cuh"

namespace tcgen {

// Each role walks the ring with its own copy.
class Ring {
 public:
  static constexpr int kBytesPerStage = 16;

  __device__ Ring(uint32_t barriers, int stages) : barriers_(barriers), stages_(stages) {}

  // For one thread per stage; a fence and a barrier must follow.
  __device__ void init_stage(int stage, int producers, int consumers) const {
    ptx::mbarrier_init(barriers_ + stage * kBytesPerStage, producers);
    ptx::mbarrier_init(barriers_ + stage * kBytesPerStage + 8, consumers);
  }

  __device__ int stage() const { return stage_; }
  __device__ uint32_t lap() const { return lap_; }
  __device__ uint32_t full_barrier() const { return barriers_ + stage_ * kBytesPerStage; }
  __device__ uint32_t empty_barrier() const { return full_barrier() + 8; }

  __device__ void wait_full() const { ptx::mbarrier_wait(full_barrier(), lap_); }
  // Passes at once on the first lap: a new barrier reports the phase before its first as complete.
  __device__ void wait_empty() const { ptx::mbarrier_wait(empty_barrier(), lap_ ^ 1); }

  // At most one lap. A role that skips stages must meet the same ones on every lap, or it may mistake the
  // phase.
  __device__ void advance(int steps = 1) {
    if ((stage_ += steps) >= stages_) stage_ -= stages_, lap_ ^= 1;
  }

 private:
  uint32_t barriers_;
  int stages_;
  int stage_ = 0;
  uint32_t lap_ = 0;
};

}  // namespace tcgen
