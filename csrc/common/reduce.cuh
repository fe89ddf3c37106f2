// Adds up the fp32 sums of warps that split K, inside a CTA and across a cluster, in a fixed order.
#pragma once

#include "common/schedule.h"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace tcgen {

__device__ __forceinline__ void add_bits(float (&total)[4], uint4 bits) {
  total[0] += __uint_as_float(bits.x), total[1] += __uint_as_float(bits.y);
  total[2] += __uint_as_float(bits.z), total[3] += __uint_as_float(bits.w);
}

// A team is the warps that work on the same rows and tokens: `ways` of them in each of `ctas` CTAs.
struct Team {
  int index;  // among the CTA's teams
  int way, ways;
  int cta = 0;
  Divisor ctas = 1;
  int first_rank = 0, rank_step = 1;  // the CTAs' ranks in the cluster
  uint32_t barrier = 0;               // for several CTAs: the team's own mbarrier, expecting one arrival
};

// A warp holds kUnits units of kFragments fragments. Unit u goes to the inbox of CTA u % ctas, where one of
// the team's warps adds up its parts. Remote parts travel by st.async, which signals the barrier as it lands:
// a cluster barrier would need a release fence, and that takes longer than all the rest.
//
// A lone warp spends about five cycles on an instruction, so construct this before the main loop if registers
// allow.
template <bool kCluster, int kUnits, int kFragments>
class Reducer {
  static constexpr int kUnitBytes = kFragments * kFragmentBytes;

 public:
  // Only the first `used` units count. `inbox` has the same offset in every CTA and takes `inbox_bytes`.
  __device__ __forceinline__ Reducer(const Team& team, int used, uint32_t inbox) : team_(team), used_(used) {
    const int ctas = kCluster ? int(team.ctas) : 1;
    parts_ = team.ways * ctas;
    own_units_ = kCluster ? team.ctas.divide(used - team.cta + ctas - 1) : used;
    const int slots = kCluster ? team.ctas.divide(used + ctas - 1) : used;
    inbox += team.index * slots * parts_ * kUnitBytes + threadIdx.x % 32 * 16;
    send_ = inbox + (team.cta * team.ways + team.way) * kUnitBytes;
    receive_ = inbox + team.way * parts_ * kUnitBytes;
    ptx::pin(send_), ptx::pin(receive_);
    if (ctas > 1 && team.way == 0 && threadIdx.x % 32 == 0) {
      ptx::mbarrier_arrive_expect_tx(team.barrier, own_units_ * (parts_ - team.ways) * kUnitBytes);
    }
  }

  // For all `threads` working threads of the CTA, once all inboxes are free. Calls finish(unit, totals).
  template <class Finish>
  __device__ __forceinline__ void run(const float (&sums)[kUnits * kFragments][4], int threads,
                                      Finish finish) {
    const int ctas = kCluster ? int(team_.ctas) : 1;
#pragma unroll
    for (int unit = 0, owner = 0; unit < kUnits; ++unit) {
      if (unit > 0 && unit >= used_) break;
      const auto part = [&](int i) {
        const float (&fragment)[4] = sums[unit * kFragments + i];
        return float4{fragment[0], fragment[1], fragment[2], fragment[3]};
      };
      if (!kCluster || owner == team_.cta) {
#pragma unroll
        for (int i = 0; i < kFragments; ++i) ptx::st_shared_v4(send_ + i * kFragmentBytes, part(i));
      } else {
        const uint32_t rank = team_.first_rank + owner * team_.rank_step;
        const uint32_t address = ptx::mapa(send_, rank), barrier = ptx::mapa(team_.barrier, rank);
#pragma unroll
        for (int i = 0; i < kFragments; ++i) ptx::st_async_v4(address + i * kFragmentBytes, part(i), barrier);
      }
      if (++owner == ctas) owner = 0, send_ += parts_ * kUnitBytes;
    }
    ptx::bar_sync(1, threads);
    if (ctas > 1) ptx::mbarrier_wait(team_.barrier, 0);

#pragma unroll 1
    for (int slot = team_.way; slot < own_units_;
         slot += team_.ways, receive_ += team_.ways * parts_ * kUnitBytes) {
      constexpr int kAtOnce = 8 / kFragments;
      // Adding to -0 changes nothing, so the compiler drops the first additions.
      float totals[kFragments][4];
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i) totals[i / 4][i % 4] = -0.0f;
      const auto add_parts = [&](int first) {
#pragma unroll
        for (int i = 0; i < kAtOnce * kFragments; ++i) {
          const uint32_t address = receive_ + first * kUnitBytes + i * kFragmentBytes;
          const uint4 bits = i < kFragments ? ptx::ld_shared_v4(address)
                                            : ptx::ld_shared_v4(address, first + i / kFragments < parts_);
          add_bits(totals[i % kFragments], bits);
        }
      };
      add_parts(0);
#pragma unroll 1
      for (int first = kAtOnce; first < parts_; first += kAtOnce) add_parts(first);
      finish(slot * ctas + team_.cta, totals);
    }
  }

  // Within `finish`: the shared memory of a unit that this warp has just read, and is free to use.
  __device__ __forceinline__ uint32_t spent() const { return receive_ - threadIdx.x % 32 * 16; }

 private:
  Team team_;
  int used_, parts_, own_units_;
  uint32_t send_, receive_;
};

}  // namespace tcgen
