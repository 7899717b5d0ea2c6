// The CPU and GPU kernels of the forward operators: validate, choose, run.
#include <ATen/ops/empty.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "backends/backends.h"
#include "launch/plan.h"
#include "overrides.h"
#include "registration.h"
#include "report.h"

namespace sdpa_rocm {
namespace {

// Returns whether it wrote the residual.
bool run(const Problem& problem, const Choice& choice, const Results& results) {
  // The ATen calls of a backend are an implementation detail, which autocast must not reach.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  switch (choice.tier) {
    case Tier::Asm:
      run_aiter(problem, choice, results);
      return false;
    case Tier::Reference:
      run_reference(problem, results);
      return false;
    case Tier::Cpu:
      run_cpu(problem, results);
      return false;
    default:
      return run_generated(problem, choice, results);
  }
}

// The schema tells the three forms apart: `.out` has no results, and those that autograd
// calls have the residual as a third.
void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().returns().size();
  const auto adopted = adopt(overrides_in_force());
  const Call call(op.schema(), *stack);
  const Problem problem = validate(call);
  Results results;
  if (count == 0) {
    results = {call.arguments.end()[-2].toTensor(), call.arguments.back().toTensor()};
    check_results(call, problem, results);
  }
  const Pass pass{forced_backend(), /*has_residual=*/count == 3};
  const Choice choice = choose_to_run(problem, pass);
  if (count == 0) {
    // First, because it throws for an inference tensor outside inference mode.
    results.output.unsafeGetTensorImpl()->bump_version();
    results.logsumexp.unsafeGetTensorImpl()->bump_version();
    if (problem.queries.is_packed())
      results = {as_one_element(results.output), results.logsumexp.unsqueeze(0)};
  } else {
    results = allocate_results(problem);
  }
  auto& [output, logsumexp, residual] = results;
  if (pass.has_residual) residual = at::empty(output.sizes(), output.options().dtype(at::kChar));
  if (!is_empty(problem, pass) && !run(problem, choice, results) && pass.has_residual) {
    residual.fill_(kUnknownResidual);
  }
  record(call, problem, pass, choice);

  if (problem.queries.is_packed() && count > 0) {
    results = {as_tokens(output), logsumexp.squeeze(0),
               pass.has_residual ? residual.squeeze(0) : residual};
  }
  torch::jit::drop(*stack, call.arguments.size());
  if (count > 0) torch::jit::push(*stack, std::move(output), std::move(logsumexp));
  if (count > 2) torch::jit::push(*stack, std::move(residual));
}

}  // namespace

// ROCm builds of PyTorch use the CUDA key too.
TORCH_LIBRARY_FRAGMENT(sdpa_rocm, library) {
  implement<forward>(library, kPublicOperators, {Key::CPU, Key::CUDA});
}
TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) {
  implement<forward>(library, kTrainingOperators, {Key::CPU, Key::CUDA});
}

}  // namespace sdpa_rocm
