// The launchers of the GEMM kernels and of what prepares their input.
#pragma once

#include "dispatch/plan.h"
#include "gemm/sizes.h"

namespace tcgen::cuda {

struct Call {
  const Card& card;
  const Plan& plan;
  const Problem& problem;
  void* scratch;
  void* stream;
  // No kernel that may still be running writes the weights, so they can be read before griddepcontrol.wait.
  bool weights_ready = false;
  // The previous kernel is known to be a GEMM of ours.
  bool follows_gemm = false;
  // It is known to be one of ours of which an SM may hold several CTAs, so that room falls free unevenly.
  bool follows_crowd = false;
  const Prologue* prologue = nullptr;  // only for a plan that rounds to 8 bits

  // Whether kernels may start before the previous one ends.
  bool overlap() const { return card.code_sm >= 90; }
};

void run_skinny(const Call& call);
void run_tiled(const Call& call);
void run_stream(const Call& call);
void run_wgmma(const Call& call);
void run_tcgen05(const Call& call);
void run_mma_fp4(const Call& call);

inline bool rounds_in_one_wave(const Call& call) { return call.problem.m <= kEarlyRowsPerSm * call.card.sms; }

struct Input {
  const uint8_t* bytes;
  int64_t row_bytes, stride_bytes;
  const float* scales;  // one per row if the input is rounded, else null
};

// The input as a 16-bit or 8-bit plan reads it: as given, or rounded to E4M3 at the start of the scratch
// memory.
Input prepare_input(const Call& call);

// Applies the call's prologue and rounds the result, in one kernel.
void round_prologue(const Call& call, uint8_t* rounded, float* scales);

}  // namespace tcgen::cuda
