// Gives Python the model's pure functions, and the kernels' own descriptor and layout code, to check on the
// host.
#include <bit>

#include "gemm/fp4_tiling.h"
#include "model/semantics.h"
#include "ptx/tcgen05_descriptors.h"

using namespace model;
using tcgen::Format;

namespace {
uint64_t packed(int first, int second) { return first << 16 | second; }
uint64_t packed(Cell cell) { return packed(cell.lane, cell.column); }
uint64_t packed(Holder holder) { return packed(holder.lane, holder.reg); }
Format format_of(uint64_t block) { return block == 16 ? Format::kNvfp4 : Format::kMxfp4; }
}  // namespace

// Every function takes an array of integers and returns one.
#define EXPORT(name, ...) \
  extern "C" uint64_t name(const uint64_t* v) { return __VA_ARGS__; }

EXPORT(matrix_is_legal, !decode_matrix(v[0]).fault)
EXPORT(matrix_address, address_of(decode_matrix(v[0]), v[1], v[2]))
EXPORT(instruction_is_legal, !decode_instruction(v[0], v[1], v[2]).fault)
EXPORT(instruction_field, [&] {
  const Shape s = decode_instruction(v[0], 1, 16);
  const int fields[] = {s.ue8m0, s.m, s.n, s.a_scale_id, s.b_scale_id, s.negate_a, s.negate_b};
  return fields[v[1]];
}())
EXPORT(scale_at, packed(scale_cell(v[0], v[1])))
EXPORT(copied_to, packed(copied_cell(v[0], v[1], v[2])))
EXPORT(fragment_at, packed(fragment_cell(v[0], v[1], v[2])))
EXPORT(a_held_by, packed(a_word(v[0], v[1])))
EXPORT(b_held_by, packed(b_word(v[0], v[1])))
EXPORT(accumulator_at, packed(accumulator_cell(v[0], v[1])))
EXPORT(a_scales_from, a_scale_lane(v[0], v[1]))
EXPORT(b_scales_from, b_scale_lane(v[0], v[1]))
EXPORT(e2m1_code, to_e2m1(std::bit_cast<float>(uint32_t(v[0]))))
EXPORT(dot, [&] {
  Row rows[2];
  for (int i = 0; i < 18; ++i) (i % 9 < 8 ? rows[i / 9].codes[i % 9] : rows[i / 9].scales) = v[2 + i];
  return std::bit_cast<uint32_t>(
      multiply_add(rows[0], rows[1], v[0], v[0] == 32, std::bit_cast<float>(uint32_t(v[1]))));
}())

EXPORT(kernel_matrix, tcgen::ptx::advanced(tcgen::ptx::matrix_descriptor(v[0], v[1]), v[2]))
EXPORT(kernel_instruction, tcgen::ptx::instruction_descriptor(format_of(v[0]), v[1], v[2], v[3]))
EXPORT(kernel_atom_offset, tcgen::atom_offset(v[0]))
EXPORT(kernel_accumulator_column, tcgen::sm100::accumulator_column(v[0], v[1]))
EXPORT(kernel_sm100_shared_bytes,
       v[3] * tcgen::sm100::Stage({.format = format_of(v[0]), .rows = int(v[1]), .tokens = int(v[2])}).bytes +
           tcgen::sm100::kFixedSmemBytes)
EXPORT(kernel_sm120_shared_bytes,
       v[3] * tcgen::sm120::Stage(format_of(v[0]), v[1], v[2]).bytes + tcgen::sm120::kBarrierBytes)
