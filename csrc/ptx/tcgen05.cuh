// The tensor cores and tensor memory (TMEM) of sm_100, sm_103 and sm_110.
// kCtas is the cta_group: 2 makes an instruction of the even CTA act on both CTAs of a pair.
// A TMEM address is lane << 16 | column.
#pragma once

#include <cuda.h>

#include "ptx/tcgen05_descriptors.h"

namespace tcgen::ptx {

// For one whole warp of each CTA. Writes the address to `slot` in shared memory and gives up the right to
// more.
template <int kCtas>
__device__ __forceinline__ void tcgen05_alloc(uint32_t slot, uint32_t columns) {
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(slot), "r"(columns),
               "n"(kCtas)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kCtas));
}

template <int kCtas>
__device__ __forceinline__ void tcgen05_dealloc(uint32_t address, uint32_t columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns),
               "n"(kCtas)
               : "memory");
}

__device__ __forceinline__ void tcgen05_fence_before_thread_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ __forceinline__ void tcgen05_fence_after_thread_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// Copies one 512-byte scale atom into four columns of every lane quarter.
template <int kCtas>
__device__ __forceinline__ void tcgen05_cp_atom(uint32_t address, uint64_t source) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(address), "l"(source), "n"(kCtas)
               : "memory");
}

template <Format kFormat, int kCtas>
__device__ __forceinline__ void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction,
                                            uint32_t a_scales, uint32_t b_scales, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %6, 0; "
      "tcgen05.mma.cta_group::%7.kind::mxf4nvf4.block_scale.block%8 [%0], %1, %2, %3, [%4], [%5], p; }" ::"r"(
          d),
      "l"(a), "l"(b), "r"(instruction), "r"(a_scales), "r"(b_scales), "r"(int(accumulate)), "n"(kCtas),
      "n"(block_elems(kFormat))
      : "memory");
}

// Arrives on `barrier` in each CTA once all earlier MMAs and copies of this thread are complete.
template <int kCtas>
__device__ __forceinline__ void tcgen05_commit(uint32_t barrier) {
  if constexpr (kCtas == 1) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
                 : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], "
        "%1;" ::"r"(barrier),
        "h"(uint16_t(0b11))
        : "memory");
  }
}

// 16 lanes x 32 columns, as four accumulator fragments of mma.sync.m16n8.
__device__ __forceinline__ void tcgen05_ld_16x256b_x4(float4 (&v)[4], uint32_t address) {
  asm volatile(
      "tcgen05.ld.sync.aligned.16x256b.x4.b32 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
      : "=f"(v[0].x), "=f"(v[0].y), "=f"(v[0].z), "=f"(v[0].w), "=f"(v[1].x), "=f"(v[1].y), "=f"(v[1].z),
        "=f"(v[1].w), "=f"(v[2].x), "=f"(v[2].y), "=f"(v[2].z), "=f"(v[2].w), "=f"(v[3].x), "=f"(v[3].y),
        "=f"(v[3].z), "=f"(v[3].w)
      : "r"(address)
      : "memory");
}

__device__ __forceinline__ void tcgen05_wait_ld() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

// An L2 policy for TMA. Data that is read once is evicted first, so that it does not push out what is reused.
__device__ __forceinline__ uint64_t createpolicy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

// In a pair, `barrier` may be the peer's.
template <int kCtas>
__device__ __forceinline__ void tma_load_4d(uint32_t destination, const CUtensorMap* map, int4 at,
                                            uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::%8.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy), "n"(kCtas)
      : "memory");
}

template <int kCtas>
__device__ __forceinline__ void tma_load_5d(uint32_t destination, const CUtensorMap* map, const int (&at)[5],
                                            uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.cta_group::%9.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier), "l"(policy),
      "n"(kCtas)
      : "memory");
}

// Writes to both CTAs of a pair, and counts the bytes of both on `barrier`.
__device__ __forceinline__ void tma_load_4d_to_pair(uint32_t destination, const CUtensorMap* map, int4 at,
                                                    uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(uint16_t(0b11))
      : "memory");
}

}  // namespace tcgen::ptx
