// Lets Python ask about cards, real or imagined, and about the plans that they would run.
#include "bindings/cards.h"

#include <mutex>

#include "bindings/tensors.h"
#include "cpu/linear.h"

namespace tcgen::bindings {

static Card& probed_card([[maybe_unused]] int device) {
#ifdef TCGEN_WITH_CUDA
  static std::array<std::pair<std::once_flag, Card>, 64> cards;
  auto& entry = cards.at(device);
  std::call_once(entry.first, [&] {
    const DeviceGuard guard(device);
    entry.second = cuda::probe_card();
  });
  return entry.second;
#else
  throw std::runtime_error("tcgen_ops was built for the CPU alone");
#endif
}

const Card& card_of(int device) { return probed_card(device); }

namespace {

void trust_fp4(int64_t device, bool trusts) { probed_card(device).trusts_fp4 = trusts; }

// Both conversions list the fields in the order of `Card` in tcgen_ops/ops/plans.py.
std::vector<int64_t> card(int64_t device) {
  const Card& c = card_of(device);
  std::vector<int64_t> facts{c.sm, c.code_sm, c.native, c.sms, c.smem_bytes, c.memory_gb_per_s, c.clock_mhz};
  facts.insert(facts.end(), c.cluster_sms.begin(), c.cluster_sms.end());
  facts.push_back(c.trusts_fp4);
  return facts;
}

Card to_card(const std::vector<int64_t>& facts) {
  require(facts.size() == 8 + kMaxCluster, "a card has ", 8 + kMaxCluster, " facts");
  const std::vector<int> f(facts.begin(), facts.end());
  Card card{f[0], f[1], f[2] != 0, f[3], f[4], f[5], f[6], {}, f.back() != 0};
  std::copy(f.begin() + 7, f.end() - 1, card.cluster_sms.begin());
  return card;
}

// One line for each candidate: name, activation bits, scratch bytes, estimated microseconds.
std::string plans(std::vector<int64_t> facts, std::string format, ScalarType type, int64_t activation_bits,
                  int64_t m, int64_t n, int64_t k, int64_t experts, bool gated) {
  require(std::min({m, n, k}) > 0 && std::max({m, n, k}) <= kMaxExtent, "sizes must be from 1 to ",
          kMaxExtent);
  const Shape shape{format == "nvfp4" ? Format::kNvfp4 : Format::kMxfp4,
                    to_dtype(type),
                    int(activation_bits),
                    int(m),
                    int(n),
                    int(k),
                    int(experts),
                    gated};
  std::ostringstream lines;
  lines.precision(9);
  candidates(to_card(facts), shape, [&](const Plan& plan) {
    lines << plan.name() << ',' << info(plan.kernel).activation_bits << ',' << plan.scratch_bytes << ','
          << plan.microseconds << '\n';
  });
  return lines.str();
}

std::string built_cards() { return TCGEN_CARDS; }

std::string cpu_instruction_set() { return cpu::instruction_set(); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("card(int device) -> int[]");
  m.def(
      "plans(int[] card, str format, ScalarType dtype, int activation_bits, int m, int n, int k, int "
      "experts, bool gated) -> str");
  m.def("trust_fp4(int device, bool trusts) -> ()");
  m.def("built_cards() -> str");
  m.def("cpu_instruction_set() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CompositeExplicitAutograd, m) {
  m.impl("card", TORCH_BOX(&card));
  m.impl("plans", TORCH_BOX(&plans));
  m.impl("trust_fp4", TORCH_BOX(&trust_fp4));
  m.impl("built_cards", TORCH_BOX(&built_cards));
  m.impl("cpu_instruction_set", TORCH_BOX(&cpu_instruction_set));
}

}  // namespace tcgen::bindings
