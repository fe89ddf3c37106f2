// What Blackwell's FP4 instructions mean, as pure functions of their operands.
//
// Written from the PTX manual and shared with no kernel. It also compiles for the host, where
// test_semantics.py pins it to tables that come from CUTLASS and MMA-Sim.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MODEL_FN __device__ inline
#else
#define MODEL_FN inline
#endif

namespace model {

MODEL_FN int field(uint64_t word, int first, int last) {
  return static_cast<int>(word >> first & ((1ull << (last - first + 1)) - 1));
}

// ---- Descriptors. `fault` says why the hardware would not take one, or is null.

struct Matrix {
  int start, leading_offset, stride_offset, swizzle_bytes;
  const char* fault;
};

MODEL_FN Matrix decode_matrix(uint64_t word) {
  const int mode = field(word, 61, 63);
  Matrix matrix{16 * field(word, 0, 13), 16 * field(word, 16, 29), 16 * field(word, 32, 45),
                mode ? 256 >> (mode / 2) : 0, nullptr};
  if (field(word, 46, 48) != 1) matrix.fault = "matrix descriptor: bits 46-48 must be 1";
  if (field(word, 14, 15) || field(word, 30, 31) || field(word, 49, 60))
    matrix.fault = "matrix descriptor: a reserved bit or a base offset is set";
  if (mode % 2) matrix.fault = "matrix descriptor: no such swizzle for K-major operands";
  if (mode && matrix.start % (8 * matrix.swizzle_bytes) + 32 > matrix.swizzle_bytes)
    matrix.fault = "matrix descriptor: the tile is not aligned to its swizzle pattern";
  return matrix;
}

// Shared-memory address of a row's byte 0 ... 31.
MODEL_FN int address_of(const Matrix& matrix, int row, int byte) {
  const int group = matrix.start + row / 8 * matrix.stride_offset;
  if (!matrix.swizzle_bytes) return group + row % 8 * 16 + byte / 16 * matrix.leading_offset + byte % 16;
  const int plain = group + row % 8 * matrix.swizzle_bytes + byte;
  return plain ^ (plain >> 7 & (matrix.swizzle_bytes / 16 - 1)) << 4;
}

struct Shape {
  int m, n, ue8m0, a_scale_id, b_scale_id, negate_a, negate_b;
  const char* fault;
};

MODEL_FN Shape decode_instruction(uint32_t word, int ctas, int block) {
  Shape shape{128 * field(word, 27, 28), 8 * field(word, 17, 22), field(word, 23, 23), field(word, 29, 30),
              field(word, 4, 5),         field(word, 13, 13),     field(word, 14, 14), nullptr};
  if (word & 0x8701904Fu) shape.fault = "instruction descriptor: sparse, transposed, K=96 or a reserved bit";
  if (field(word, 7, 9) != 1 || field(word, 10, 11) != 1)
    shape.fault = "instruction descriptor: operands must be E2M1";
  if (shape.m != 128 * ctas) shape.fault = "instruction descriptor: M must be 128 for each CTA";
  if (!shape.n || shape.n > 256 || shape.n % (8 * ctas)) shape.fault = "instruction descriptor: illegal N";
  if (block == 32 && !shape.ue8m0) shape.fault = "instruction descriptor: blocks of 32 need UE8M0 scales";
  if ((shape.a_scale_id | shape.b_scale_id) % (64 / block))
    shape.fault = "instruction descriptor: illegal scale id";
  return shape;
}

// ---- Tensor memory. Cells are relative to the address that the instruction names.

struct Cell {
  int lane, column;
};

// The word that holds an operand row's scales, as the accumulator rows of one lane quarter see it.
MODEL_FN Cell scale_cell(int row, int quarter) { return {32 * quarter + row % 32, row / 32}; }

// Where tcgen05.cp.32x128b.warpx4 puts a word of a source row.
MODEL_FN Cell copied_cell(int row, int word, int quarter) { return {32 * quarter + row, word}; }

// What a register of tcgen05.ld or .st holds. `bits` names the shape: 32x32b, 16x128b or 16x256b.
MODEL_FN Cell fragment_cell(int bits, int thread, int reg) {
  if (bits == 32) return {thread, reg};
  if (bits == 128) return {thread / 4 + 8 * (reg % 2), 4 * (reg / 2) + thread % 4};
  return {thread / 4 + 8 * (reg / 2 % 2), 8 * (reg / 4) + 2 * (thread % 4) + reg % 2};
}

// ---- mma.sync.m16n8k64. A word is 8 consecutive k of one row.

struct Holder {
  int lane, reg;
};

MODEL_FN Holder a_word(int m, int word) { return {4 * (m % 8) + word % 4, m / 8 + 2 * (word / 4)}; }
MODEL_FN Holder b_word(int n, int word) { return {4 * n + word % 4, word / 4}; }
MODEL_FN Cell accumulator_cell(int lane, int reg) {
  return {lane / 4 + 8 * (reg / 2), 2 * (lane % 4) + reg % 2};
}
MODEL_FN int a_scale_lane(int m, int thread_id) { return 4 * (m % 8) + 2 * thread_id + m / 8; }
MODEL_FN int b_scale_lane(int n, int thread_id) { return 4 * n + thread_id; }

// ---- Arithmetic

MODEL_FN uint32_t to_e2m1(float value) {
  if (value != value) return 7;
  const float x = fabsf(value);
  const int code =
      (x > .25f) + (x >= .75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) + (x >= 3.5f) + (x > 5.f);
  return code | (copysignf(1.f, value) < 0) << 3;
}

// Four times the sum of the products of eight pairs of unsigned codes.
MODEL_FN int magnitude_products(uint32_t a, uint32_t b) {
#ifdef __CUDACC__
  const auto doubled = [](uint32_t codes) { return __byte_perm(0x03020100, 0x0C080604, codes); };
  return __dp4a(doubled(a), doubled(b), __dp4a(doubled(a >> 16), doubled(b >> 16), 0u));
#else
  const auto doubled = [](uint32_t code) { return 0xC8643210u >> 4 * (code & 7) & 15; };
  int sum = 0;
  for (int shift = 0; shift < 32; shift += 4) sum += doubled(a >> shift) * doubled(b >> shift);
  return sum;
#endif
}

// 64 k of one row, and their scales from the low byte up.
struct Row {
  uint32_t codes[8];
  uint32_t scales;
};

// One output of one MMA: four exact sums of 16 products and c, each cut 35 bits below the largest
// exponent, added exactly, and rounded toward zero.
MODEL_FN float multiply_add(const Row& a, const Row& b, int block, bool ue8m0, float c) {
  constexpr int kZeroExponent = -139;
  uint32_t c_bits;
  memcpy(&c_bits, &c, 4);
  const int c_field = field(c_bits, 23, 30);
  if (c_field == 255) return c;

  int integers[5], exponents[5];
  for (int group = 0; group < 4; ++group) {
    int all = 0, negative = 0;
    for (int word = 2 * group; word < 2 * group + 2; ++word) {
      const uint32_t x = a.codes[word], y = b.codes[word];
      all += magnitude_products(x & 0x77777777, y & 0x77777777);
      negative += magnitude_products(x & ((x ^ y) >> 3 & 0x11111111) * 7, y & 0x77777777);
    }
    int significand = 1, exponent = 0;
    for (int side = 0; side < 2; ++side) {
      const int byte = (side ? b.scales : a.scales) >> (block == 16 ? group : group / 2) * 8 & 255;
      if (byte >= (ue8m0 ? 0xFF : 0x7F)) return NAN;  // or a sign bit, which PTX forbids
      significand *= ue8m0 ? 8 : byte < 8 ? byte : 8 + byte % 8;
      exponent += ue8m0 ? byte - 127 : byte < 8 ? -6 : byte / 8 - 7;
    }
    integers[group] = (all - 2 * negative) * significand;
    exponents[group] = all && significand ? exponent : kZeroExponent;
  }
  integers[4] = (field(c_bits, 0, 22) | (c_field > 0) << 23) * (c_bits >> 31 ? -1 : 1);
  exponents[4] = !integers[4] ? kZeroExponent : c_field ? c_field - 127 : -126;

  int top = exponents[0];
  for (const int exponent : exponents) top = exponent > top ? exponent : top;
  int64_t sum = 0;
  for (int term = 0; term < 5; ++term) {
    const int shift = exponents[term] - (term < 4 ? 8 : 23) - (top - 35);
    const int64_t size = integers[term] < 0 ? -integers[term] : integers[term];
    const int64_t aligned = shift >= 0 ? size << shift : shift > -32 ? size >> -shift : 0;
    sum += integers[term] < 0 ? -aligned : aligned;
  }
  double exact = static_cast<double>(sum);
  uint64_t bits;
  memcpy(&bits, &exact, 8);
  if (sum) bits = (bits >> 29 << 29) + (static_cast<uint64_t>(top - 35) << 52);
  memcpy(&exact, &bits, 8);
  return static_cast<float>(exact);
}

}  // namespace model
