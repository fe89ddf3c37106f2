#include "dispatch/plan.h"

#include <sstream>

namespace tcgen {

std::string Plan::name() const {
  std::ostringstream text;
  text << info(kernel).name << ' ' << rows << 'x' << tokens << " k" << split_k << " c" << multicast << " s"
       << stages;
  return text.str();
}

void candidates(const Card&, const Shape&, const Offer&) {}

std::optional<Plan> choose(const Card& card, const Shape& shape) {
  std::optional<Plan> best;
  candidates(card, shape, [&](const Plan& plan) {
    if (!best || plan.microseconds < best->microseconds) best = plan;
  });
  return best;
}

}  // namespace tcgen
