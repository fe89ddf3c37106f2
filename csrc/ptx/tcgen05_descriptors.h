// The descriptors of tcgen05.mma and tcgen05.cp. They are run-time values that the assembler cannot check,
// so they are built here, where host tests can run them.
#pragma once

#include "common/layout.h"

namespace tcgen::ptx {

// A K-major matrix in shared memory whose rows are `row_bytes` apart: 16 (no swizzle), 32, 64 or 128.
// A swizzled tile is aligned to eight rows, and `address` may point at any 32 bytes of its first row.
TCGEN_SHARED_FN uint64_t matrix_descriptor(uint32_t address, int row_bytes) {
  const uint64_t start = (address & 0x3FFFF) >> 4;  // in a cluster the high bits hold the CTA's rank
  const uint64_t leading_offset = 1;                // unused
  const uint64_t eight_row_offset = 8 * row_bytes >> 4;
  const uint64_t version = 1;
  const uint64_t swizzle = row_bytes == 128 ? 2 : row_bytes == 64 ? 4 : row_bytes == 32 ? 6 : 0;
  return start | leading_offset << 16 | eight_row_offset << 32 | version << 46 | swizzle << 61;
}

// The same matrix, `bytes` further on. The start address never carries out of its field.
TCGEN_SHARED_FN uint64_t advanced(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & ~0xFFFFFFFFull) | (uint32_t(descriptor) + (bytes >> 4));
}

// A dense m x n x 64 product of E2M1 operands, whose scales start at byte `scale_id` of their words.
TCGEN_SHARED_FN uint32_t instruction_descriptor(Format format, int m, int n, int scale_id) {
  const uint32_t e2m1 = 1, ue8m0 = format == Format::kMxfp4;
  const uint32_t a = e2m1 << 7 | scale_id << 29, b = e2m1 << 10 | scale_id << 4;
  return a | b | (n >> 3) << 17 | ue8m0 << 23 | (m >> 7) << 27;
}

}  // namespace tcgen::ptx
