#include "gradients.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "tensor_checks.h"

namespace sdpa_rocm {

Backward checked_backward(const Problem& problem, const Results& saved, const Results& grads) {
  const int64_t shape[] = {problem.batch, problem.heads, problem.queries.size, problem.value_dim};
  const auto check = [&](const char* name, const at::Tensor& tensor, size_t rank,
                         at::ScalarType type) {
    if (!tensor.defined()) return;
    check_same_device(name, tensor, problem.query);
    TORCH_CHECK(tensor.sizes() == at::IntArrayRef(shape, rank) && tensor.scalar_type() == type,
                "sdpa_rocm: ", name, " must be ", dtype_name(type), " of shape ",
                at::IntArrayRef(shape, rank), ", got ", dtype_name(tensor.scalar_type()),
                " of shape ", tensor.sizes());
  };
  check("output", saved.output, 4, problem.query.scalar_type());
  check("logsumexp", saved.logsumexp, 3, at::kFloat);
  check("residual", saved.residual, 4, at::kChar);
  check("grad_output", grads.output, 4, problem.query.scalar_type());
  check("grad_logsumexp", grads.logsumexp, 3, at::kFloat);
  return {
      saved,
      grads.output.defined() ? grads.output : at::zeros({}, problem.query.options()).expand(shape),
      grads.logsumexp};
}

Gradients allocate_gradients(const Problem& problem, Wanted wanted, at::IntArrayRef bias_sizes) {
  const auto like = [&](bool is_wanted, const at::Tensor& input) {
    return is_wanted ? allocate_dense(problem, input, input.size(3)) : at::Tensor();
  };
  Gradients gradients{like(wanted.query, problem.query), like(wanted.key, problem.key),
                      like(wanted.value, problem.value)};
  if (wanted.bias) {
    TORCH_CHECK(problem.bias.defined() && problem.bias.is_floating_point(),
                "sdpa_rocm: only a floating bias has a gradient");
    at::DimVector sizes(4 - bias_sizes.size(), 1);
    sizes.append(bias_sizes.begin(), bias_sizes.end());
    gradients.bias = at::empty(sizes, problem.bias.options());
  }
  if (wanted.sinks) {
    TORCH_CHECK(problem.sinks.defined(), "sdpa_rocm: there are no sinks to have a gradient");
    gradients.sinks = at::empty({problem.heads}, problem.sinks.options());
  }
  return gradients;
}

void copy_wanted(const Gradients& from, const Gradients& to) {
  const auto sources = from.all(), destinations = to.all();
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].defined() && !sources[i].is_same(destinations[i]))
      destinations[i].copy_(sources[i]);
  }
}

}  // namespace sdpa_rocm
