// What stands before and after the grouped GEMMs of a mixture of experts.
#pragma once

#include "dispatch/plan.h"

namespace tcgen::cuda {

// Sorts the (token, choice) pairs by expert, stably. An expert out of range counts as the nearest one.
struct Routing {
  const int64_t* chosen;  // [tokens, top_k]
  int pairs, top_k, experts;
  int* offsets;  // [experts + 1]
  int* tokens;   // [pairs]: the token of each sorted row
  int* places;   // [tokens, top_k]: the sorted row of each pair
};

// out[token] = sum over its choices of weight * rows[place], in fp32.
struct Combining {
  const void* rows;  // [pairs, width], 16-byte aligned; width is a multiple of 8
  const int* places;
  const void* weights;  // [tokens, top_k]
  void* out;
  Dtype dtype, weight_dtype;
  int tokens, top_k, width;
};

void route(const Routing& routing, bool overlap, void* stream);
void combine(const Card& card, const Combining& combining, void* stream);

}  // namespace tcgen::cuda
