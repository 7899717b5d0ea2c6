// The portable backward kernels' arguments. None uses atomics, so the results repeat bit for bit.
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

  const auto plan_of = [&](std::string_view kind) {
    return kind.empty() ? nullptr : plan_for(*problem.gpu, kernel_spec(problem, kind));
  };
  const bool needs_deltas = gradients.key.defined() || gradients.bias.defined();
  const auto for_rows = plan_of(gradients.query.defined() ? "backward_query"
                                : needs_deltas            ? "backward_deltas"
                                                          : "backward_rows");
  const auto for_keys = plan_of(kind_for_keys(gradients));
  const auto for_bias = plan_of(gradients.bias.defined() ? "backward_bias" : "");

  KernelLaunch launch(problem);
  launch.add_inputs();
  launch.add_backward(backward);
  launch.add_terms();
  const Gradients written = launch.add_gradients(gradients);

  launch.order_by_length();
  launch.run_on_tiles(*for_rows);
  if (for_keys) launch.run_on_tiles(*for_keys, /*of_keys=*/true);
  if (for_bias) run_for_bias(problem, *for_bias, gradients.bias, launch);
  copy_wanted(written, gradients);
}

}  // namespace sdpa_rocm
