// torch.ops.tcgen_ops.linear and its siblings: they validate, allocate and hand over to a kernel.
#include "cpu/linear.h"

#include "bindings/cards.h"
#include "bindings/fused.h"

namespace tcgen::bindings {
namespace {

struct Call {
  Tensor x, tiles, rows;
  std::optional<Tensor> bias, offsets;
  int64_t n, k, activation_bits;
  std::string plan;  // empty to let the cost model choose
  Prologue prologue;
  std::optional<Tensor> total;  // if given, the result is added to it
  Activation gate = kNoActivation;
};

// `x` as rows that a kernel can read, copied only if it has to be. Fills in where they are.
Tensor arrange_input(Tensor x, Problem& problem) {
  problem.x_stride = problem.k;
  if (!x.is_contiguous()) {
    x = allocating(x, [&] { return torch::stable::reshape(x, {problem.m, problem.k}); });
    if (x.stride(1) != 1 || x.stride(0) < problem.k) x = as_contiguous(x);
    if (problem.m > 1) problem.x_stride = x.stride(0);
  }
  if (x.is_cuda() && (problem.k % 8 || problem.x_stride % 8 || !is_aligned(x.data_ptr()))) {
    Tensor padded = empty_like(x, {problem.m, round_up(problem.k, 8)}, x.scalar_type());
    if (problem.k % 8) torch::stable::zero_(padded);
    Tensor filled = torch::stable::narrow(padded, 1, 0, problem.k);
    torch::stable::copy_(filled, torch::stable::reshape(x, {problem.m, problem.k}));
    problem.x_stride = problem.k = round_up(problem.k, 8);
    x = padded;
  }
  problem.x = x.data_ptr();
  return x;
}

#ifdef TCGEN_WITH_CUDA
void run_on_gpu(const Call& call, Problem problem) {
  const int device = call.x.get_device_index();
  const DeviceGuard guard(device);
  const Card& card = card_of(device);
  const Shape shape{problem.weights.format,
                    problem.dtype,
                    int(call.activation_bits),
                    problem.m,
                    int(call.n),
                    int(call.k),
                    call.offsets ? problem.experts : 0,
                    bool(call.gate)};
  std::optional<Plan> plan;
  if (call.plan.empty()) {
    plan = choose(card, shape);
    require(plan.has_value(), "this card has no kernel for ", call.x.scalar_type(), " input");
  } else {
    int rows = 0, tokens = 0;  // spares most candidates the cost of being named
    std::sscanf(call.plan.c_str(), "%*s %dx%d", &rows, &tokens);
    candidates(card, shape, [&](const Plan& candidate) {
      if (candidate.rows == rows && candidate.tokens == tokens && candidate.name() == call.plan)
        plan = candidate;
    });
    require(plan.has_value(), "plan '", call.plan, "' is not a candidate for this card and shape");
  }
  std::optional<Tensor> scratch;
  if (plan->scratch_bytes) scratch = empty_like(call.x, {plan->scratch_bytes}, ScalarType::Byte);
  void* stream = current_stream(call.x);
  // A prologue shares the kernel that rounds the input to 8 bits, if there is one.
  const bool shared = call.prologue && info(plan->kernel).activation_bits == 8 && call.k <= kMaxHeldRow;
  std::optional<Tensor> input;
  if (call.prologue && !shared) {
    input = empty_like(call.x, {problem.m, problem.k}, call.x.scalar_type());
    cuda::run_prologue(card, call.prologue,
                       {problem.x, input->data_ptr(), problem.dtype, problem.m, problem.k}, stream);
    problem.x = input->data_ptr();
  }
  cuda::run(card, *plan, problem, scratch ? scratch->data_ptr() : nullptr, stream,
            shared ? &call.prologue : nullptr);
}
#endif

Tensor run(Call call) {
  const Tensor& x = call.x;
  const ScalarType type = x.scalar_type();
  std::vector<int64_t> sizes = x.sizes().vec();
  require(!sizes.empty() && sizes.back() == call.k, "the layer takes ", call.k,
          " input features, but the input's last dimension is ", sizes.empty() ? 0 : sizes.back());
  require(call.k > 0, "the kernels need at least one input feature");
  require(same_device(x, call.tiles), "the input and the layer's weights are on different devices");
  const int64_t m = x.numel() / call.k, experts = call.offsets ? call.offsets->numel() - 1 : 0;
  require(m <= kMaxExtent, "the input has ", m, " rows; the limit is ", kMaxExtent);

  Problem problem{.weights = to_weights(call.tiles, call.rows, call.n, call.k, experts),
                  .dtype = to_dtype(type),
                  .m = int(m),
                  .k = int(call.k),
                  .gate = call.gate};
  if (call.offsets) {
    require(experts > 0 && call.offsets->scalar_type() == ScalarType::Int && call.offsets->is_contiguous() &&
                same_device(x, *call.offsets),
            "offsets must be contiguous int32, one more than there are experts, on the input's device");
    problem.offsets = static_cast<const int*>(call.offsets->data_ptr());
    problem.experts = experts;
  }
  if (call.bias) {
    require(call.bias->scalar_type() == type, "the input is ", type, " but the bias is ",
            call.bias->scalar_type());
    require(call.bias->numel() == problem.experts * call.n && same_device(x, *call.bias),
            "the bias must have one value for each of ", call.n, " outputs, on the input's device");
    call.bias = as_contiguous(*call.bias);
    problem.bias = call.bias->data_ptr();
  }
  require(!call.gate || call.n % (2 * kGroupRows) == 0, "a gate takes a multiple of 64 results, got ",
          call.n);
  sizes.back() = problem.outputs();
  if (call.total) {
    require(call.n % 8 == 0, "a result that is added must have a multiple of 8 outputs, got ", call.n);
    operand("the total", *call.total, x, m * call.n);
    problem.accumulate = true;
  }
  Tensor out = call.total ? *call.total : empty_like(x, sizes, type);
  if (m == 0 || call.n == 0) return out;
  problem.out = out.data_ptr();
  const Tensor input = arrange_input(x, problem);
#ifdef TCGEN_WITH_CUDA
  if (x.is_cuda()) return run_on_gpu(call, problem), out;
#endif
  cpu::linear(problem, parallel_for);
  return out;
}

Tensor linear(Tensor x, Tensor tiles, Tensor rows, std::optional<Tensor> bias, int64_t n, int64_t k,
              int64_t activation_bits) {
  return run({std::move(x), std::move(tiles), std::move(rows), std::move(bias), {}, n, k, activation_bits});
}

[[maybe_unused]] Tensor grouped_linear(Tensor x, Tensor tiles, Tensor rows, std::optional<Tensor> bias,
                                       Tensor offsets, int64_t n, int64_t k, int64_t activation_bits) {
  return run({x, tiles, rows, bias, offsets, n, k, activation_bits});
}

[[maybe_unused]] Tensor run_plan(Tensor x, Tensor tiles, Tensor rows, std::optional<Tensor> bias,
                                 std::optional<Tensor> offsets, int64_t n, int64_t k, std::string plan) {
  return run({x, tiles, rows, bias, offsets, n, k, 4, plan});
}

[[maybe_unused]] Tensor norm_linear(Tensor x, Tensor tiles, Tensor rows, std::optional<Tensor> bias,
                                    int64_t n, int64_t k, int64_t activation_bits,
                                    std::optional<Tensor> residual, Tensor weight, double epsilon,
                                    bool plus_one, std::optional<Tensor> inner_weight, double inner_epsilon,
                                    std::string activation) {
  const Activation gate = activation.empty() ? kNoActivation : to_activation(activation);
  const Prologue norm = to_norm(x, residual, weight, epsilon, plus_one, inner_weight, inner_epsilon);
  return run({x, tiles, rows, bias, {}, n, k, activation_bits, {}, norm, {}, gate});
}

[[maybe_unused]] Tensor gated_linear(Tensor x, Tensor tiles, Tensor rows, std::optional<Tensor> bias,
                                     int64_t n, int64_t k, int64_t activation_bits,
                                     std::optional<Tensor> offsets, std::string activation,
                                     std::string plan) {
  return run({x, tiles, rows, bias, offsets, n, k, activation_bits, plan, {}, {}, to_activation(activation)});
}

[[maybe_unused]] void add_linear(Tensor x, Tensor tiles, Tensor rows, std::optional<Tensor> bias, int64_t n,
                                 int64_t k, int64_t activation_bits, Tensor total, std::string plan) {
  run({x, tiles, rows, bias, {}, n, k, activation_bits, plan, {}, total});
}

}  // namespace

#define TCGEN_OPERANDS "(Tensor x, Tensor tiles, Tensor rows, Tensor? bias, "
#define TCGEN_SIZES "int out_features, int in_features, "

STABLE_TORCH_LIBRARY_FRAGMENT(tcgen_ops, m) {
  m.def("linear" TCGEN_OPERANDS TCGEN_SIZES "int activation_bits) -> Tensor");
  // A gradient registered from Python costs every call a trip through Python, so inference has its own name.
  m.def("linear_no_grad" TCGEN_OPERANDS TCGEN_SIZES "int activation_bits) -> Tensor");
  m.def("grouped_linear" TCGEN_OPERANDS "Tensor offsets, " TCGEN_SIZES "int activation_bits) -> Tensor");
  m.def("run_plan" TCGEN_OPERANDS "Tensor? offsets, " TCGEN_SIZES "str plan) -> Tensor");
  m.def("norm_linear" TCGEN_OPERANDS TCGEN_SIZES "int activation_bits, " TCGEN_NORM
        ", str activation) -> Tensor");
  m.def("gated_linear" TCGEN_OPERANDS TCGEN_SIZES
        "int activation_bits, Tensor? offsets, str activation, str plan) -> Tensor");
  m.def("add_linear" TCGEN_OPERANDS TCGEN_SIZES "int activation_bits, Tensor(t!) total, str plan) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CPU, m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("linear_no_grad", TORCH_BOX(&linear));
}

#ifdef TCGEN_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(tcgen_ops, CUDA, m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("linear_no_grad", TORCH_BOX(&linear));
  m.impl("grouped_linear", TORCH_BOX(&grouped_linear));
  m.impl("run_plan", TORCH_BOX(&run_plan));
  m.impl("norm_linear", TORCH_BOX(&norm_linear));
  m.impl("gated_linear", TORCH_BOX(&gated_linear));
  m.impl("add_linear", TORCH_BOX(&add_linear));
}
#endif

}  // namespace tcgen::bindings
