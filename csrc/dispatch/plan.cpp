#include "dispatch/plan.h"

#include <cstdio>
#include <deque>

#include "dispatch/families.h"

namespace tcgen {

std::string Plan::name() const {
  char text[96];
  const int length = std::snprintf(text, sizeof text, "%s %dx%d k%d w%d c%d s%d", info(kernel).name, rows,
                                   tokens, split_k, ways, multicast, stages);
  if (k_parts > 1) std::snprintf(text + length, sizeof text - length, " p%d", k_parts);
  return text;
}

namespace {

// Whether both operands of a gate reach one warp, or one staging buffer.
bool can_gate(const Plan& plan) {
  switch (plan.kernel) {
    case Kernel::kSkinny:
      return plan.rows == kGroupRows;
    case Kernel::kWgmma:
    case Kernel::kWgmmaFp8:
      return plan.ways * plan.split_k == 1;
    case Kernel::kMmaFp4:
      return plan.tokens >= 128;
    default:
      return plan.rows % (2 * kGroupRows) == 0;
  }
}

}  // namespace

void candidates(const Card& card, const Shape& shape, const Offer& any) {
  const Offer offer = !shape.gated ? any : [&](const Plan& plan) {
    if (can_gate(plan)) any(plan);
  };
  if (shape.dtype == Dtype::kFp32 || (shape.dtype == Dtype::kBf16 && card.code_sm < 80)) return;
  // Decoding is bound by reading the weights, so rounding its input would cost accuracy and a launch for
  // nothing.
  constexpr int kDecodeRows = 16;
  const bool may_round = shape.activation_bits <= 8 && shape.m > kDecodeRows;
  offer_skinny(card, shape, offer);
  offer_tiled(card, shape, false, offer);
  if (card.code_sm == 89 && may_round) offer_tiled(card, shape, true, offer);
  if (card.sm == 90 && card.native) {
    offer_stream(card, shape, offer);
    offer_wgmma(card, shape, false, offer);
    if (may_round) offer_wgmma(card, shape, true, offer);
  }
  if (may_round) offer_fp4(card, shape, offer);
}

std::optional<Plan> choose(const Card& card, const Shape& shape) {
  // Ranking hundreds of candidates takes longer than a launch, and a model asks the same few questions over
  // and over.
  struct Answer {
    Card card;
    Shape shape;
    std::optional<Plan> best;
  };
  thread_local std::deque<Answer> recent;
  constexpr size_t kRemembered = 64;
  for (const Answer& answer : recent) {
    if (answer.shape == shape && answer.card == card) return answer.best;
  }

  std::optional<Plan> best;
  candidates(card, shape, [&](const Plan& plan) {
    if (!best || plan.microseconds < best->microseconds) best = plan;
  });
  if (recent.size() == kRemembered) recent.pop_back();
  recent.push_front({card, shape, best});
  return best;
}

}  // namespace tcgen
