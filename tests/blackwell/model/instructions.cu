// The functions that rewrite.py calls in place of Blackwell's instructions.
#include "tensor_core.cuh"

using namespace model;

#define INSTRUCTION extern "C" __device__ __noinline__

namespace {

constexpr uint32_t kWholeWarp = ~0u;
constexpr uint32_t kPoison = ~0u;  // NaN as an accumulator and as a scale of either kind

__device__ void require_uniform(uint32_t value) {
  require(__all_sync(kWholeWarp, value == __shfl_sync(kWholeWarp, value, 0)),
          "the threads of a warp disagree on an operand of an aligned instruction", value);
}

__device__ void require_no_write_in_flight(uint32_t column, uint32_t count, const char* text) {
  Cta& issuer = cta(rank() - rank() % max(fresh(cta(rank()).ctas), 1));
  for (uint32_t i = column + lane(); i < column + count; i += 32) {
    const uint32_t ticket = fresh(issuer.written_by[i]);
    require(ticket <= completed(issuer), text, i);
  }
}

__device__ volatile uint32_t& fragment(uint32_t address, uint32_t bits, uint32_t reg) {
  const Cell cell = fragment_cell(bits, lane(), reg);
  return tensor_memory(rank(), (address >> 16) + cell.lane, (address & 0xFFFF) + cell.column);
}

__device__ const TensorMap& find_map(const uint64_t* map) {
  for (const TensorMap& known : model_control.tensor_maps) {
    bool same = true;
    for (int i = 0; i < 16 && same; ++i) same = known.words[i] == map[i];
    if (same) return known;
  }
  require(false, "a tensor map was not made by cuTensorMapEncodeTiled");
  return model_control.tensor_maps[0];
}

__device__ uint32_t spare_barrier() { return shared_base() + model_control.shared_bytes + 8 * warp(); }

}  // namespace

// ---- Waiting

INSTRUCTION uint32_t model_try_wait(uint32_t barrier, uint32_t parity) {
  const uint32_t mask = __match_any_sync(__activemask(), barrier + parity);
  if (__all_sync(mask, phase_is_over(barrier, parity))) {
    __threadfence();
    return 1;
  }
  work(mask, rank());
  if (rank() % 2) work(mask, rank() - 1);
  check_deadline("a wait on an mbarrier timed out", offset_of(barrier));
  __syncwarp(mask);
  return 0;
}

// Lets the next kernel run ahead, so that it reads stale data unless it waits for this one.
INSTRUCTION void model_launched_dependents() {
  const bool prepares_input = !SPECIAL("%dynamic_smem_size");
  if (prepares_input && blockIdx.x == 0 && model_control.seed % kSlowParties == kTensorCore)
    sleep_ns(10'000'000);
}

// ---- Tensor memory

INSTRUCTION void model_alloc(uint32_t ctas, uint32_t slot, uint32_t count) {
  require_uniform(count);
  require(count >= kUnitColumns && count <= kColumns && __popc(count) == 1, "tcgen05.alloc: illegal size",
          count);
  require(SPECIAL("%cluster_nctarank") % ctas == 0, "cta_group::2 needs a cluster of pairs");
  Cta& state = cta(rank());
  const uint32_t earlier = fresh(state.allocations);
  require(!fresh(state.relinquished), "tcgen05.alloc after relinquish_alloc_permit");
  require(!earlier || count <= fresh(state.last_size), "tcgen05.alloc: larger than the one before", count);

  // Any free place will do, so the seed picks one.
  uint32_t column = draw(earlier) * count % kColumns;
  for (uint32_t tried = 0; fresh(state.allocation_at[column / kUnitColumns]); tried += count) {
    require(tried < kColumns, "tcgen05.alloc would block for ever", count);
    column = (column + count) % kColumns;
  }
  for (uint32_t i = lane(); i < count * kLanes; i += 32)
    tensor_memory(rank(), i % kLanes, column + i / kLanes) = kPoison;
  __threadfence();
  __syncwarp();
  if (!lane()) {
    for (uint32_t i = column; i < column + count; i += kUnitColumns)
      fresh(state.allocation_at[i / kUnitColumns]) = column + 1;
    fresh(state.ctas) = ctas, fresh(state.last_size) = count;
    __threadfence();
    fresh(state.allocations) = earlier + 1;
    while (ctas == 2 && fresh(cta(rank() ^ 1).allocations) <= earlier)
      check_deadline("tcgen05.alloc: the peer CTA never allocates", count);
    __threadfence();
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(slot), "r"(column) : "memory");
  }
  __syncwarp();
}

INSTRUCTION void model_relinquish() {
  __syncwarp();
  fresh(cta(rank()).relinquished) = 1;
}

INSTRUCTION void model_dealloc(uint32_t ctas, uint32_t address, uint32_t count) {
  require_uniform(address);
  Cta& state = cta(rank());
  require(fresh(state.ctas) == ctas, "tcgen05.dealloc: wrong cta_group", ctas);
  const uint32_t column = lane() * kUnitColumns;
  const bool freed = column < kColumns && fresh(state.allocation_at[lane()]) == address + 1;
  require(__popc(__ballot_sync(kWholeWarp, freed)) * kUnitColumns == count,
          "tcgen05.dealloc: no allocation has this address and size", address);
  require_no_write_in_flight(address, count, "tcgen05.dealloc while an MMA or copy is in flight");
  if (freed) fresh(state.allocation_at[lane()]) = 0;
  __syncwarp();
}

// Opens a tcgen05.ld or .st; one call per register follows.
INSTRUCTION void model_access(uint32_t address, uint32_t bits, uint32_t registers, uint32_t stores) {
  require_uniform(address);
  const uint32_t first_lane = address >> 16, column = address & 0xFFFF;
  const Cell last = fragment_cell(bits, 31, registers - 1);
  require(first_lane / 32 == warp() % 4, "a warp reaches for tensor-memory lanes of another", address);
  require(first_lane % (last.lane + 1) == 0, "the tensor-memory lane is misaligned", address);
  require(warp() < 16, "the model handles 16 warps", warp());
  sleep_ns(delay_ns(kReaders, address));
  require_allocated(rank(), column, last.column + 1);
  require_no_write_in_flight(column, last.column + 1, "tensor memory is accessed while an MMA is writing it");
  for (uint32_t i = lane(); i <= last.column; i += 32)
    atomicOr(&cta(rank()).unawaited[column + i], 1u << (16 * stores + warp()));
  note_progress();
  __syncwarp();
}

INSTRUCTION uint32_t model_ld(uint32_t address, uint32_t bits, uint32_t reg) {
  return fragment(address, bits, reg);
}

INSTRUCTION void model_st(uint32_t address, uint32_t bits, uint32_t reg, uint32_t value) {
  fragment(address, bits, reg) = value;
}

INSTRUCTION void model_wait_access(uint32_t stores) {
  __threadfence();
  __syncwarp();
  for (uint32_t i = lane(); i < kColumns; i += 32)
    atomicAnd(&cta(rank()).unawaited[i], ~(1u << (16 * stores + warp())));
  __threadfence();
  __syncwarp();
}

// ---- Asynchronous instructions

INSTRUCTION void model_mma(uint32_t ctas, uint32_t block, uint32_t d, uint64_t a, uint64_t b,
                           uint32_t instruction, uint32_t a_scales, uint32_t b_scales, uint32_t accumulate) {
  require_issuer(ctas);
  const Shape shape = decode_instruction(instruction, ctas, block);
  require(!shape.fault, shape.fault, instruction);
  require(!decode_matrix(a).fault, decode_matrix(a).fault, a);
  require(!decode_matrix(b).fault, decode_matrix(b).fault, b);
  require(a_scales % 2 == 0 && b_scales % 2 == 0, "scales must start at an even column");
  issue({.a = a,
         .b = b,
         .kind = kMma,
         .ctas = ctas,
         .parts = ctas * kLanes,
         .target = claim_columns(d, shape.n, ctas, true),
         .instruction = instruction,
         .a_scales = claim_columns(a_scales, kLanes / 32, ctas, false),
         .b_scales = claim_columns(b_scales, (shape.n + 31) / 32, ctas, false),
         .block = block,
         .accumulate = accumulate});
}

INSTRUCTION void model_cp(uint32_t ctas, uint32_t address, uint64_t source) {
  require_issuer(ctas);
  require(!decode_matrix(source).fault, decode_matrix(source).fault, source);
  require(address % 4 == 0, "tcgen05.cp: the column is misaligned", address);
  issue({.a = source,
         .kind = kCopy,
         .ctas = ctas,
         .parts = ctas * 32,
         .target = claim_columns(address, 4, ctas, true)});
}

INSTRUCTION void model_commit(uint32_t ctas, uint32_t barrier, uint32_t is_multicast, uint32_t mask) {
  require_issuer(ctas);
  if (!is_multicast) mask = 1u << (barrier >> 24);
  require(mask && !(mask >> SPECIAL("%cluster_nctarank")), "tcgen05.commit signals a CTA outside the cluster",
          mask);
  issue({.kind = kCommit, .ctas = ctas, .parts = 1, .target = barrier, .multicast = mask});
}

// ---- TMA. The copy engine is the real one.

INSTRUCTION void model_before_load(uint32_t destination) {
  sleep_ns(delay_ns(kLoads, destination + static_cast<uint32_t>(completed(cta(rank())))));
  note_progress();
}

INSTRUCTION uint32_t model_inner_coordinate(const uint64_t* map, uint32_t coordinate) {
  return coordinate >> find_map(map).counts_nibbles;
}

// An H100 signals only in the CTA that receives the data. So a cta_group::2 load goes to a spare
// mbarrier, returned here, and model_end_pair_load passes data and signal on.
INSTRUCTION uint32_t model_begin_pair_load(const uint64_t* map) {
  const uint32_t barrier = spare_barrier();
  require(warp() < kSpareBarriers &&
              model_control.shared_bytes + 8 * kSpareBarriers <= SPECIAL("%dynamic_smem_size"),
          "no shared memory is left for the model's mbarriers");
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(find_map(map).box_bytes)
               : "memory");
  return barrier;
}

INSTRUCTION void model_end_pair_load(const uint64_t* map, uint32_t destination, uint32_t barrier,
                                     uint32_t is_multicast, uint32_t mask) {
  if (!is_multicast) mask = 1u << rank();
  require(destination == own(destination) && mask >> rank() & 1,
          "the model needs a load to include its own CTA");
  require(!(mask >> SPECIAL("%cluster_nctarank")), "a multicast names a CTA outside the cluster", mask);
  require(barrier >> 25 == rank() / 2, "a load signals an mbarrier outside its pair", barrier);
  while (!phase_is_over(spare_barrier(), 0)) check_deadline("a load never arrived", destination);
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(spare_barrier()) : "memory");

  const uint32_t bytes = find_map(map).box_bytes;
  for (uint32_t to = 0; mask >> to; ++to) {
    if (!(mask >> to & 1)) continue;
    for (uint32_t at = destination; to != rank() && at < destination + bytes; at += 16) {
      const uint4 v = read_shared(rank(), offset_of(at));
      asm volatile("st.shared::cluster.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(in_cta(to, at)), "r"(v.x),
                   "r"(v.y), "r"(v.z), "r"(v.w)
                   : "memory");
    }
    __threadfence();
    // Each destination's bytes count in the CTA of its pair that has the parity of the given mbarrier.
    const uint32_t signalled = in_cta((to & ~1u) | (barrier >> 24 & 1), barrier);
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(signalled),
                 "r"(bytes)
                 : "memory");
  }
}

// ---- sm_120 and conversions

INSTRUCTION float4 model_mma_sync(uint32_t block, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                                  uint32_t b0, uint32_t b1, float c0, float c1, float c2, float c3,
                                  uint32_t a_scales, uint32_t a_byte, uint32_t a_thread, uint32_t b_scales,
                                  uint32_t b_byte, uint32_t b_thread) {
  require((a_byte | b_byte) < 4 && (a_byte | b_byte) % (64 / block) == 0 && a_thread < 2 && b_thread < 4,
          "mma.sync: illegal scale selector");
  const uint32_t salt = __shfl_sync(kWholeWarp, a0 ^ b0, 0);
  if (draw(salt) % 16 == 0) sleep_ns(delay_ns(kReaders, salt));
  const uint32_t a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  float c[] = {c0, c1, c2, c3};
#pragma unroll
  for (int reg = 0; reg < 4; ++reg) {
    const auto [m, n] = accumulator_cell(lane(), reg);
    Row a_row, b_row;
#pragma unroll
    for (int word = 0; word < 8; ++word) {
      // A shuffle reads the register that its source lane names, and `reg` is the same in every lane.
      const int a_reg = a_word(accumulator_cell(0, reg).lane, word).reg;
      a_row.codes[word] = __shfl_sync(kWholeWarp, a[a_reg], a_word(m, word).lane);
      b_row.codes[word] = __shfl_sync(kWholeWarp, b[b_word(0, word).reg], b_word(n, word).lane);
    }
    a_row.scales = __shfl_sync(kWholeWarp, a_scales, a_scale_lane(m, a_thread)) >> 8 * a_byte;
    b_row.scales = __shfl_sync(kWholeWarp, b_scales, b_scale_lane(n, b_thread)) >> 8 * b_byte;
    c[reg] = multiply_add(a_row, b_row, block, block == 32, c[reg]);
  }
  __syncwarp();
  return {c[0], c[1], c[2], c[3]};
}

INSTRUCTION uint32_t model_cvt_e2m1x2(float high, float low) { return to_e2m1(high) << 4 | to_e2m1(low); }
