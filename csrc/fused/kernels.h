// The kernels that run between a decoder's GEMMs. All tensors are contiguous and 16-byte aligned.
// They round wherever the same steps in PyTorch would; tcgen_ops/ops/fused.py holds those steps.
#pragma once

#include "dispatch/plan.h"

namespace tcgen {

// What turns the rows that a caller has into a GEMM's input: RMSNorm.
struct Prologue {
  const void* norm_weight = nullptr;
  float epsilon = 0;
  void* residual = nullptr;            // if given, a row is added to it, in place, and the sum is normalised
  bool plus_one = false;               // Gemma's: the factor is 1 + weight, and only the product is rounded
  const void* inner_weight = nullptr;  // of a norm that the row goes through first, before it is added
  float inner_epsilon = 0;

  explicit operator bool() const { return norm_weight; }
  bool plain() const { return !plus_one && !inner_weight; }
};

// The longest row that one CTA holds in registers, as it must to normalise it or to round it to 8 bits.
inline constexpr int kMaxHeldRow = 32768;
// Other norms than the plain one take twice the registers.
inline constexpr int kMaxGeneralRow = 8192;

struct Rows {
  const void* x;
  void* out;
  Dtype dtype;
  int count, width;  // of the output; `width` is a multiple of 8
};

// One layer's attention: the projections of the new tokens, and the cache.
struct Heads {
  void* qkv;                    // [batch][tokens][heads + 2 * kv_heads][head_dim]
  void *keys, *values;          // [batch][kv_heads][capacity][head_dim]
  const void *cos, *sin;        // [capacity][rotary_dim]
  const void *q_norm, *k_norm;  // [head_dim], or both null
  float epsilon;
  Dtype dtype;
  int batch, heads, kv_heads, head_dim, capacity;
  int rotary_dim;               // a multiple of 16; later dimensions are not rotated
  bool plus_one;                // of both norms, as in Prologue
  float softcap;                // unless it is 0, a scaled score s becomes softcap * tanh(s / softcap)
  const void* sinks = nullptr;  // [heads]: if given, one more score in each softmax, with no value
};

// Causal attention over the first `tokens` of the cache.
struct Prompt {
  void* out;  // [batch][tokens][heads][head_dim]
  int tokens;
  int window;   // the tokens that a query sees, its own included
  float scale;  // positive
};

// Attention for one new token of each sequence.
struct Step : Heads {
  const int64_t* positions;  // of the new tokens, which are also their places in the cache
  void* out;                 // [batch][heads][head_dim]
  float scale;
  int window;          // the tokens that a query sees, its own included; 0 for all
  int splits;          // the most CTAs that share one sequence and head
  float* partials;     // [batch][heads][splits][partial_floats], if there are several splits
  unsigned* counters;  // [batch][heads], zero before and after
};

// Values and their sums are handled in runs of 64 dimensions.
TCGEN_SHARED_FN int padded_dim(int head_dim) { return round_up(head_dim, 64); }
TCGEN_SHARED_FN int partial_floats(int head_dim) { return padded_dim(head_dim) + 4; }

// A low-rank term of some of a GEMM's outputs: scale * b * (a * input).
struct Adapter {
  const void *a, *b;   // [rank][inputs] and [outputs][rank]
  int first, outputs;  // multiples of 8
  int rank;            // a multiple of 4
  int first_rank;      // the sum of the ranks of those before it
  float scale;
};

inline constexpr int kMaxAdapters = 12, kMaxAdaptedRows = 2048;

// What follows the GEMM of layers with adapters.
struct Adapted {
  Adapter adapters[kMaxAdapters];
  int count, ranks;
  bool fp32;          // their matrices, which otherwise have the rows' dtype
  const void* input;  // the GEMM's: [rows][inputs], a multiple of 8
  int inputs;
  float* reduced;   // scratch: [rows][ranks]
  Activation gate;  // if given, applied to the sums as in run_gate
};

// A router's verdict on a few tokens. Each goes to the `top_k` experts with the highest logits.
struct Scores {
  const void* logits;  // [tokens][experts]
  int tokens, experts, top_k;
  bool normalize;  // the softmax runs over the chosen experts alone
};

// The choices, for grouped GEMMs.
struct Sorted {
  int* offsets;   // [experts + 1]
  int* places;    // [tokens][top_k]: where each choice lies among the rows sorted by expert
  void* weights;  // [tokens][top_k]
};

// RMSNorm, and a router on its result.
struct Router {
  Prologue norm;
  const void *weight, *bias;  // [experts][width], and [experts] or null
  void* logits;               // [tokens][experts]
  int experts;
};

// Gated experts, whose weighted sum is added to `down.out`. Their layers are stacked and of one format.
struct Mixture {
  Scores scores;
  Problem up, down;  // `up.out` is `down.x`: [tokens][top_k][down.k], and that is a multiple of 16
  // Without one it is gpt-oss's: gate and up rows alternate, both results are clamped to `limit`, and the
  // output is gate * sigmoid(alpha * gate) * (up + 1).
  Activation gate;
  float alpha, limit;
};

inline constexpr int kMaxRoutedTokens = 64, kMaxRoutedExperts = 256, kMaxTopK = 32;
inline constexpr int kMaxScoredRow = 8192, kMaxMixedExperts = 16;

namespace cuda {

void run_prologue(const Card& card, const Prologue& prologue, const Rows& rows, void* stream);

// The input's rows are twice as long as the output's: activation(first half) * second half.
void run_gate(const Card& card, Activation activation, const Rows& rows, void* stream);

// `rows.x` is the GEMM's result.
void run_adapters(const Card& card, const Adapted& adapted, const Rows& rows, void* stream);

// Rotates the queries of a prompt in place, and writes its keys and values to the start of the cache.
void run_rotary(const Card& card, const Heads& heads, int tokens, void* stream);

void run_prompt_attention(const Heads& heads, const Prompt& prompt, void* stream);  // sm_90 alone

int attention_splits(const Card& card, const Heads& heads, int window);
void run_attention(const Card& card, const Step& step, void* stream);

// For a few rows of at most kMaxScoredRow values. `rows.out` gets their norm.
void run_router(const Card& card, const Router& router, const Rows& rows, void* stream);

// Chooses experts, and sorts copies of the rows by expert.
void run_sorting(const Card& card, const Scores& scores, const Rows& rows, const Sorted& sorted,
                 void* stream);

// For at most kMaxMixedExperts choices a token.
void run_mixture(const Card& card, const Mixture& mixture, void* stream);

}  // namespace cuda
}  // namespace tcgen
