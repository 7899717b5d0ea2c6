// The CPU and GPU kernels of the backward operators.
#include <ATen/ops/empty.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include "backends/backends.h"
#include "choices.h"
#include "signatures.h"

namespace sdpa_rocm {
namespace {

using Wanted = std::array<bool, 4>;
using Returned = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

Gradients differentiate(const Problem& problem, const Results& saved, const Results& grads,
                        Wanted wanted, at::IntArrayRef bias_sizes) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Backward backward = checked_backward(problem, saved, grads);
  if (forced_backend() == Backend::Asm) backward.saved.residual.reset();  // Its forward keeps none.
  const Gradients gradients = allocate_gradients(problem, wanted, bias_sizes);
  if (!problem.has_rows() || problem.keys == 0) {
    for (const at::Tensor& gradient : gradients.all()) {
      if (gradient.defined()) gradient.zero_();
    }
    return gradients;
  }
  const BackwardSelection selection = select_backward(problem, gradients, forced_backend());
  switch (selection.backend) {
    case Backend::Asm:
      run_asm(problem, *selection.asm_schedule, backward, gradients);
      break;
    case Backend::Reference:
      run_reference(problem, backward, gradients);
      break;
    case Backend::Cpu:
      run_cpu(problem, backward, gradients);
      break;
    case Backend::Generated:
      run_generated(problem, backward, gradients);
  }
  return gradients;
}

// An operator cannot return an undefined tensor, so those that are not wanted are empty.
template <typename Shape>
at::Tensor returned(const at::Tensor& gradient, const Problem& problem, Shape shape) {
  return gradient.defined() ? shape(gradient) : at::empty({0}, problem.query.options());
}

template <typename... Arguments>
struct PaddedKernel {
  static Returned run(Optional grad_output, Optional grad_logsumexp, Required output,
                      Required logsumexp, Wanted wanted, Arguments... arguments,
                      Optional residual) {
    const auto adopted = adopt(choices_in_force());
    const Call call{arguments...};
    const Problem problem = validate(call);
    const at::IntArrayRef bias_sizes =
        problem.bias.defined() ? call.bias->sizes() : at::IntArrayRef();
    const auto [query, key, value, bias] =
        differentiate(problem, {output, logsumexp, residual.value_or(at::Tensor())},
                      {grad_output.value_or(at::Tensor()), grad_logsumexp.value_or(at::Tensor())},
                      wanted, bias_sizes);
    const std::identity as_it_is;
    return {
        returned(query, problem, as_it_is), returned(key, problem, as_it_is),
        returned(value, problem, as_it_is),
        returned(bias, problem, [&](const at::Tensor& padded) { return padded.view(bias_sizes); })};
  }
};

template <typename... Arguments>
struct PackedKernel {
  static Returned run(Optional grad_output, Optional grad_logsumexp, Required output,
                      Required logsumexp, Wanted wanted, Arguments... arguments,
                      Optional residual) {
    const auto adopted = adopt(choices_in_force());
    const Problem problem = validate(PackedCall{arguments...});
    const Results saved{as_one_element(output), logsumexp.unsqueeze(0),
                        residual ? residual->unsqueeze(0) : at::Tensor()};
    const Results grads{grad_output ? as_one_element(*grad_output) : at::Tensor(),
                        grad_logsumexp ? grad_logsumexp->unsqueeze(0) : at::Tensor()};
    const auto [query, key, value, bias] = differentiate(problem, saved, grads, wanted, {});
    return {returned(query, problem, as_tokens), returned(key, problem, as_tokens),
            returned(value, problem, as_tokens), returned(bias, problem, as_tokens)};
  }
};

void register_backward(torch::Library& library) {
  library.impl("attention_backward", TORCH_FN(WithPaddedArguments<PaddedKernel>::run));
  library.impl("varlen_attention_backward", TORCH_FN(WithPackedArguments<PackedKernel>::run));
}

}  // namespace

TORCH_LIBRARY_IMPL(_sdpa_rocm, CUDA, library) { register_backward(library); }
TORCH_LIBRARY_IMPL(_sdpa_rocm, CPU, library) { register_backward(library); }

}  // namespace sdpa_rocm
