// Carries out a choice of generated kernels.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "backends/backends.h"
#include "launch/kernel_launch.h"

namespace sdpa_rocm {

bool run_generated(const Problem& problem, const Choice& choice, const Results& results) {
  if (const auto padded = without_plan(problem)) return run_generated(*padded, choice, results);
  const Plans plans = plans_for(*problem.gpu, choice);
  const Plan& main = *plans[choice.main];
  const bool has_values = problem.value_dim > 0;
  const at::Tensor output = has_values ? writable(results.output)
                                       : at::empty(problem.query.sizes(), problem.query.options());
  const at::Tensor logsumexp =
      results.logsumexp.is_contiguous()
          ? results.logsumexp
          : at::empty(results.logsumexp.sizes(), results.logsumexp.options());
  KernelLaunch launch(problem);
  launch.add_results({output, logsumexp, results.residual});
  const auto decode = std::ranges::find(plans, GridRule::Splits,
                                        [](const auto& plan) { return plan->kind().grid; });
  decode != plans.end() || problem.keys.paging ? launch.add_caches() : launch.add_inputs();
  if (problem.is_step()) {
    launch.add_step(**decode, decode->get() == &main ? nullptr : &main, choice.step);
  } else if (decode != plans.end()) {
    launch.add_splits(main, choice.splits);
  }
  launch.add_schedule(main, choice.ranks);
  launch.run(plans);

  if (has_values && !output.is_same(results.output)) results.output.copy_(output);
  if (!logsumexp.is_same(results.logsumexp)) results.logsumexp.copy_(logsumexp);
  return main.shape.has_residual;
}

void run_generated(const Problem& problem, const Choice& choice, const Backward& backward,
                   const Gradients& gradients) {
  if (problem.value_dim == 0) {
    // The logsumexp still has gradients. A column of zeros stands in for the values.
    const auto zeros = [](const at::Tensor& like) {
      return at::zeros({like.size(0), like.size(1), like.size(2), 1}, like.options());
    };
    Problem widened = problem;
    widened.value = zeros(problem.value);
    widened.value_dim = 1;
    const at::Tensor output = zeros(problem.query);
    return run_generated(widened, choice,
                         {{output, backward.saved.logsumexp}, output, backward.grad_logsumexp},
                         {gradients.query, gradients.key, {}, gradients.bias, gradients.sinks});
  }

  const Plans plans = plans_for(*problem.gpu, choice);
  KernelLaunch launch(problem);
  launch.add_inputs();
  launch.add_backward(backward);
  launch.add_lse_delta();
  at::Tensor shifts, deltas, dq_accum;
  if (choice.tier == Tier::Tuned) {
    const at::Tensor& like = backward.saved.logsumexp;
    // Side by side, so that one load can take both.
    const at::Tensor both =
        at::empty({like.size(0), like.size(1), 2, like.size(2)}, like.options());
    shifts = both.select(2, 0);
    deltas = both.select(2, 1);
    if (plans[choice.main]->kind().tuned->adds_dq) {
      // Whole sectors, so that no atomic straddles two. Hopper shuffles each run of 32.
      const int64_t run = problem.gpu->vendor == Vendor::Amd ? 16 : 32;
      const int64_t width = (problem.head_dim + run - 1) / run * run;
      dq_accum = at::empty({like.size(0), like.size(1), like.size(2), width}, like.options());
    }
    launch.add_one_pass(*plans[choice.main - 1], shifts, deltas, dq_accum);
  }
  const Gradients written = launch.add_gradients(gradients);
  launch.add_schedule(*plans[choice.main], choice.ranks);
  launch.run(plans);
  copy_wanted(written, gradients);
}

}  // namespace sdpa_rocm
