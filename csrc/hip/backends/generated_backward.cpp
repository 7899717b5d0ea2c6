// The portable backward kernels' arguments. None uses atomics, so the results repeat bit for bit.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "backends.h"
#include "kernel_launch.h"

namespace sdpa_rocm {
namespace {

std::string_view kind_for_keys(const Gradients& gradients) {
  if (gradients.key.defined()) return gradients.value.defined() ? "backward_keys" : "backward_key";
  return gradients.value.defined() ? "backward_value" : "";
}

void run_for_bias(const Problem& problem, const Plan& plan, const at::Tensor& gradient,
                  KernelLaunch& launch) {
  const auto size = [&](int dim) { return static_cast<int32_t>(gradient.size(dim)); };
  // Its tiles are square.
  const auto tiles_along = [&](int dim) {
    return (gradient.size(dim) + plan.shape.tile_rows - 1) / plan.shape.tile_rows;
  };
  const int64_t tiles = gradient.size(0) * gradient.size(1) * tiles_along(2) * tiles_along(3);
  TORCH_CHECK(tiles <= std::numeric_limits<int32_t>::max() - kWorkgroupsPerLaunch,
              "sdpa_rocm: a bias of shape ", gradient.sizes(),
              " is too large for its gradient on a GPU");
  launch.arguments.grad_bias = {launch.pointer("grad_bias", gradient, true), size(0), size(1),
                                size(2), size(3)};
  for (int32_t& first = launch.arguments.grad_bias.first_tile; first < tiles;
       first += kWorkgroupsPerLaunch) {
    launch.run(plan, std::min(kWorkgroupsPerLaunch, tiles - first));
  }
}

// The kernel that writes the row terms which the kernels of `of` read.
KernelSpec backward_rows_spec(const KernelSpec& of) {
  return {.head_dim = of.value_dim,
          .value_dim = of.value_dim,
          .dtype = of.dtype,
          .scoring = of.scoring == "folded" ? "folded" : "scaled",
          .kind = "backward_rows",
          .packed = of.packed};
}

}  // namespace

void run_generated(const Problem& problem, const Backward& backward, const Gradients& gradients) {
  if (problem.value_dim == 0) {
    // The logsumexp still has gradients. A column of zeros stands in for the values.
    const auto zeros = [](const at::Tensor& like) {
      return at::zeros({like.size(0), like.size(1), like.size(2), 1}, like.options());
    };
    Problem widened = problem;
    widened.value = zeros(problem.value);
    widened.value_dim = 1;
    const at::Tensor output = zeros(problem.query);
    return run_generated(widened,
                         {{output, backward.saved.logsumexp}, output, backward.grad_logsumexp},
                         {gradients.query, gradients.key, {}, gradients.bias});
  }

  if (try_hopper(problem, backward, gradients)) return;

  const KernelSpec spec = kernel_spec(problem);
  const auto plan_of = [&](std::string_view kind) {
    KernelSpec wanted = spec;
    wanted.kind = kind;
    return kind.empty() ? nullptr : plan_for(*problem.gpu, wanted);
  };
  const bool needs_deltas = gradients.key.defined() || gradients.bias.defined();
  const auto for_rows = gradients.query.defined() ? plan_of("backward_query")
                        : needs_deltas ? plan_of("backward_deltas")
                                       : plan_for(*problem.gpu, backward_rows_spec(spec));
  const auto for_keys = plan_of(kind_for_keys(gradients));
  const auto for_bias = plan_of(gradients.bias.defined() ? "backward_bias" : "");

  const auto options = backward.saved.logsumexp.options();
  const at::Tensor shifts = at::empty(backward.saved.logsumexp.sizes(), options);
  const at::Tensor deltas = at::empty(shifts.sizes(), options);
  KernelLaunch launch(problem);
  launch.add_inputs();
  launch.add_backward(backward, shifts, deltas);
  const Gradients written = launch.add_gradients(gradients);

  launch.order_by_length();
  launch.run_on_tiles(*for_rows);
  if (for_keys) launch.run_on_tiles(*for_keys, /*of_keys=*/true);
  if (for_bias) run_for_bias(problem, *for_bias, gradients.bias, launch);
  copy_wanted(written, gradients);
}

}  // namespace sdpa_rocm
