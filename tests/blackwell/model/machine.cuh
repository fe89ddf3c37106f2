// The H100 as the model uses it: its place in the grid, its clock, and memory that other CTAs share.
#pragma once

#include "semantics.h"
#include "state.h"

extern "C" {
__device__ model::Control model_control;
extern __shared__ __align__(16) char model_shared[];
}

namespace model {

#define SPECIAL(name)                            \
  [] {                                           \
    uint32_t value;                              \
    asm("mov.u32 %0, %" name ";" : "=r"(value)); \
    return value;                                \
  }()

MODEL_FN uint32_t rank() { return SPECIAL("%cluster_ctarank"); }
MODEL_FN uint32_t lane() { return SPECIAL("%laneid"); }
MODEL_FN uint32_t thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
MODEL_FN uint32_t warp() { return thread() / 32; }

MODEL_FN uint32_t cta_index(uint32_t of_rank) {
  const uint32_t cluster = SPECIAL("%clusterid.x") +
                           SPECIAL("%nclusterid.x") *
                               (SPECIAL("%clusterid.y") + SPECIAL("%nclusterid.y") * SPECIAL("%clusterid.z"));
  return cluster * SPECIAL("%cluster_nctarank") + of_rank;
}

MODEL_FN Cta& cta(uint32_t of_rank) { return model_control.ctas[cta_index(of_rank)]; }

template <class T>
MODEL_FN volatile T& fresh(T& value) {
  return value;
}

MODEL_FN volatile uint32_t& tensor_memory(uint32_t of_rank, int lane, int column) {
  return model_control.tensor_memory[(cta_index(of_rank) * kColumns + column) * kLanes + lane];
}

__device__ __noinline__ void fail(const char* text, uint64_t value) {
  if (!atomicExch(&model_control.failed, 1)) {
    volatile Report& report = *model_control.report;
    report.cta = cta_index(rank()), report.thread = thread(), report.value = value;
    for (int i = 0; text[i]; ++i) report.text[i] = text[i];
    __threadfence_system();
    __trap();
  }
}

// Other threads that fail wait here for the first one's trap.
MODEL_FN void require(bool condition, const char* text, uint64_t value = 0) {
  if (condition) return;
  fail(text, value);
  while (fresh(model_control.failed)) __nanosleep(1000);
}

// ---- Time

MODEL_FN unsigned long long now() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

MODEL_FN void note_progress() { fresh(model_control.last_progress) = now(); }

// Called by whoever waits. The limit runs from the last load or tensor-core operation of any CTA.
MODEL_FN void check_deadline(const char* text, uint64_t value) {
  constexpr long long kPatience = 3'000'000'000;
  const unsigned long long last = fresh(model_control.last_progress);
  if (!last) note_progress();
  require(!last || static_cast<long long>(now() - last) < kPatience, text, value);
  __nanosleep(500);
}

MODEL_FN uint32_t draw(uint32_t salt) {
  uint32_t x = (model_control.seed + 1) * 0x9E3779B9u ^ salt * 0x85EBCA6Bu;
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// A modelled MMA takes some 300 us, so delays that are to change the order of events are of that size.
MODEL_FN uint32_t delay_ns(Slow party, uint32_t salt) {
  if (model_control.seed % kSlowParties != party) return 0;
  return draw(salt + 0x10001 * (32 * cta_index(rank()) + warp())) % 1'000'000;
}

MODEL_FN void sleep_ns(uint32_t nanoseconds) {
  for (const unsigned long long end = now() + nanoseconds; now() < end;) __nanosleep(2000);
}

// ---- Shared memory. An address has the CTA's rank above bit 24.

MODEL_FN uint32_t shared_base() { return static_cast<uint32_t>(__cvta_generic_to_shared(model_shared)); }
MODEL_FN uint32_t offset_of(uint32_t address) { return address & 0xFFFFFF; }
MODEL_FN uint32_t own(uint32_t address) {
  return shared_base() - offset_of(shared_base()) + offset_of(address);
}

MODEL_FN uint32_t in_cta(uint32_t of_rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own(address)), "r"(of_rank));
  return address;
}

MODEL_FN uint4 read_shared(uint32_t of_rank, uint32_t offset) {
  require(offset >= 1024 && offset + 16 <= offset_of(shared_base()) + model_control.shared_bytes,
          "an operand lies outside the CTA's shared memory", offset);
  uint4 v;
  if (of_rank == rank()) {
    asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(own(offset)));
  } else {
    asm volatile("ld.volatile.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(in_cta(of_rank, offset)));
  }
  return v;
}

MODEL_FN void arrive(uint32_t of_rank, uint32_t barrier) {
  if (of_rank == rank()) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(own(barrier)) : "memory");
  } else {
    asm volatile(
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(in_cta(of_rank, barrier))
        : "memory");
  }
}

MODEL_FN bool phase_is_over(uint32_t barrier, uint32_t parity) {
  uint32_t over;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
               : "=r"(over)
               : "r"(barrier), "r"(parity)
               : "memory");
  return over;
}

}  // namespace model
