// The asynchronous half of tcgen05: a queue per CTA, worked off in order.
//
// Issuing an instruction only queues it. Its parts (the rows of an MMA or a copy) are carried out by
// whichever threads of the CTA or its peer are waiting on an mbarrier, and it reads its operands only
// then. A kernel that does not wait therefore sees no result, or feeds the MMA the wrong data.
#pragma once

#include "machine.cuh"

namespace model {

MODEL_FN Row read_row(uint32_t of_rank, const Matrix& matrix, int row, uint32_t scales, bool negate) {
  const uint4 low = read_shared(of_rank, address_of(matrix, row, 0));
  const uint4 high = read_shared(of_rank, address_of(matrix, row, 16));
  Row result{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, scales};
  for (uint32_t& word : result.codes) word ^= negate ? 0x88888888 : 0;
  return result;
}

// One accumulator row. In a pair each CTA has its own rows of A, half of B, and all scales of B.
MODEL_FN void run_mma(const Operation& op, uint32_t issuer, int part) {
  const Shape shape = decode_instruction(op.instruction, op.ctas, op.block);
  const Matrix a = decode_matrix(op.a), b = decode_matrix(op.b);
  const uint32_t home = issuer + part / kLanes;
  const int m = part % kLanes, n_per_cta = shape.n / op.ctas;
  const auto scales = [&](uint32_t first_column, int row, int id) {
    const Cell cell = scale_cell(row, m / 32);
    return tensor_memory(home, cell.lane, first_column + cell.column) >> 8 * id;
  };
  const Row a_row = read_row(home, a, m, scales(op.a_scales, m, shape.a_scale_id), shape.negate_a);
#pragma unroll 1
  for (int n = 0; n < shape.n; ++n) {
    volatile uint32_t& d = tensor_memory(home, m, op.target + n);
    const float c = op.accumulate ? __uint_as_float(d) : 0.0f;
    const Row b_row = read_row(issuer + n / n_per_cta, b, n % n_per_cta,
                               scales(op.b_scales, n, shape.b_scale_id), shape.negate_b);
    d = __float_as_uint(multiply_add(a_row, b_row, op.block, shape.ue8m0, c));
  }
}

MODEL_FN void run_copy(const Operation& op, uint32_t issuer, int part) {
  const uint32_t home = issuer + part / 32;
  const uint4 source = read_shared(home, address_of(decode_matrix(op.a), part % 32, 0));
  const uint32_t words[] = {source.x, source.y, source.z, source.w};
  for (int quarter = 0; quarter < 4; ++quarter) {
    for (int word = 0; word < 4; ++word) {
      const Cell cell = copied_cell(part % 32, word, quarter);
      tensor_memory(home, cell.lane, op.target + cell.column) = words[word];
    }
  }
}

MODEL_FN void run_commit(const Operation& op) {
  for (uint32_t to = 0; to < 16; ++to) {
    if (op.multicast >> to & 1) arrive(to, op.target);
  }
}

// The threads of `mask` each take a part of the oldest operation that the CTA `issuer` has queued.
__device__ __noinline__ void work(uint32_t mask, uint32_t issuer) {
  Cta& state = cta(issuer);
  const uint32_t first_lane = __ffs(mask) - 1;
  unsigned long long cursor = 0;
  uint32_t taken = 0;
  if (lane() == first_lane) {
    cursor = fresh(state.cursor);
    if (cursor >> 32 < fresh(state.issued)) {
      __threadfence();
      Operation& op = state.queue[(cursor >> 32) % kQueueSlots];
      taken = min(__popc(mask), fresh(op.parts) - static_cast<uint32_t>(cursor));
      if (taken &&
          (now() < fresh(op.not_before) || atomicCAS(&state.cursor, cursor, cursor + taken) != cursor))
        taken = 0;
    }
  }
  cursor = __shfl_sync(mask, cursor, first_lane);
  taken = __shfl_sync(mask, taken, first_lane);
  if (!taken) return;

  __threadfence();
  Operation op;
  uint4 pieces[sizeof op / 16];
  const auto* slot = reinterpret_cast<const uint4*>(&state.queue[(cursor >> 32) % kQueueSlots]);
  for (int i = 0; i < sizeof op / 16; ++i) pieces[i] = __ldcg(slot + i);
  memcpy(&op, pieces, sizeof op);
  if (const uint32_t position = __popc(mask & ((1u << lane()) - 1)); position < taken) {
    const int part = static_cast<uint32_t>(cursor) + position;
    if (op.kind == kMma) run_mma(op, issuer, part);
    if (op.kind == kCopy) run_copy(op, issuer, part);
    if (op.kind == kCommit) run_commit(op);
    __threadfence();
  }
  __syncwarp(mask);
  if (lane() == first_lane && atomicAdd(&state.finished_parts, taken) + taken == op.parts) {
    fresh(state.finished_parts) = 0;
    note_progress();
    __threadfence();
    fresh(state.cursor) = ((cursor >> 32) + 1) << 32;
  }
  __syncwarp(mask);
}

MODEL_FN uint32_t completed(Cta& state) { return fresh(state.cursor) >> 32; }

MODEL_FN void require_allocated(uint32_t of_rank, uint32_t column, uint32_t count) {
  require(column + count <= kColumns, "a tensor-memory address is out of range", column);
  for (uint32_t unit = column / kUnitColumns; unit * kUnitColumns < column + count; ++unit)
    require(fresh(cta(of_rank).allocation_at[unit]), "a tensor-memory column is not allocated", column);
}

// Checks the columns that an instruction names, in every CTA that it acts on, and returns the first.
__device__ __noinline__ uint32_t claim_columns(uint32_t address, uint32_t count, uint32_t ctas, bool writes) {
  const uint32_t column = field(address, 0, 15);
  require(!field(address, 16, 29), "tcgen05.mma and .cp take addresses in lane 0", address);
  for (uint32_t home = rank(); home < rank() + ctas; ++home) {
    require_allocated(home, column, count);
    const uint32_t* unawaited = cta(home).unawaited + column;
    uint32_t busy = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < count; ++i) busy |= __ldcg(unawaited + i);
    require(!(busy >> 16), "tensor memory is used before tcgen05.wait::st", column);
    require(!(busy && writes), "tensor memory is overwritten before tcgen05.wait::ld", column);
  }
  if (writes) {
    Cta& state = cta(rank());
    const uint32_t ticket = fresh(state.issued) + 1;
    for (uint32_t i = 0; i < count; ++i) fresh(state.written_by[column + i]) = ticket;
  }
  return column;
}

MODEL_FN void require_issuer(uint32_t ctas) {
  Cta& state = cta(rank());
  require(fresh(state.ctas) == ctas, "the cta_group is not that of an earlier tcgen05.alloc", ctas);
  require(rank() % ctas == 0, "only the even CTA of a pair issues tcgen05.mma, .cp and .commit");
  const uint32_t earlier = atomicExch(&state.issuer, thread() + 1);
  require(!earlier || earlier == thread() + 1, "a second thread issues tcgen05.mma, .cp or .commit",
          earlier - 1);
}

MODEL_FN void issue(Operation op) {
  Cta& state = cta(rank());
  const uint32_t index = fresh(state.issued);
  while (index - completed(state) >= kQueueSlots) work(1u << lane(), rank());
  op.not_before = now() + 4 * delay_ns(kTensorCore, index);
  state.queue[index % kQueueSlots] = op;
  __threadfence();
  fresh(state.issued) = index + 1;
}

}  // namespace model
