// The CPU and GPU kernels of the backward operators.
#include <ATen/ops/empty.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "backends/backends.h"
#include "launch/plan.h"
#include "overrides.h"
#include "registration.h"
#include "report.h"

namespace sdpa_rocm {
namespace {

void run(const Problem& problem, const Pass& pass, const Choice& choice, const Backward& backward,
         const Gradients& gradients) {
  if (is_empty(problem, pass)) {
    for (const at::Tensor& gradient : gradients.all()) {
      if (gradient.defined()) gradient.zero_();
    }
    if (pass.wanted.sinks)
      gradients.sinks.copy_(sink_grads_without_keys(problem, backward).sum(2).sum(0));
    return;
  }
  switch (choice.tier) {
    case Tier::Asm:
      return run_aiter(problem, choice, backward, gradients);
    case Tier::Reference:
      return run_reference(problem, backward, gradients);
    case Tier::Cpu:
      return run_cpu(problem, backward, gradients);
    default:
      return run_generated(problem, choice, backward, gradients);
  }
}

void backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto adopted = adopt(overrides_in_force());
  const Call call(op.schema(), *stack);
  const Problem problem = validate(call);
  const bool is_packed = problem.queries.is_packed();
  const auto given = [&](size_t index, bool has_tokens_first) {
    const at::Tensor& tensor = Call::as_tensor(call.arguments[index]);
    if (!is_packed || !tensor.defined()) return tensor;
    return has_tokens_first ? as_one_element(tensor) : tensor.unsqueeze(0);
  };
  Backward backward = checked_backward(
      problem, {given(2, true), given(3, false), given(call.arguments.size() - 1, false)},
      {given(0, true), given(1, false)});
  const Pass pass = backward_pass(call.arguments[4], backward.saved.residual.defined());
  if (!pass.has_residual) backward.saved.residual.reset();
  const at::Tensor bias = call.tensor("bias");
  const Gradients gradients =
      allocate_gradients(problem, pass.wanted, bias.defined() ? bias.sizes() : at::IntArrayRef());
  const Choice choice = choose_to_run(problem, pass);
  log_declined_asm(problem, pass, choice);
  run(problem, pass, choice, backward, gradients);
  record(call, problem, pass, choice);

  torch::jit::drop(*stack, call.arguments.size());
  for (const at::Tensor& gradient : gradients.all()) {
    // An operator cannot return an undefined tensor, so those that are not wanted are empty.
    stack->emplace_back(!gradient.defined()                ? at::empty({0}, problem.query.options())
                        : gradient.is_same(gradients.bias) ? gradient.view(bias.sizes())
                        : is_packed && gradient.dim() == 4 ? as_tokens(gradient)
                                                           : gradient);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) {
  implement<backward>(library, kBackwardOperators, {Key::CPU, Key::CUDA});
}

}  // namespace sdpa_rocm
