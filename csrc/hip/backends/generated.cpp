// The generated forward kernels' arguments.
#include <ATen/ops/empty.h>

#include "backends.h"
#include "decode.h"
#include "generated_schedule.h"

namespace sdpa_rocm {
namespace {

void run_queued(const Problem& problem, const Plan& plan, KernelLaunch& launch) {
  const auto opening = plan_for(*problem.gpu, opening_spec());
  const bool ranks = ranks_queue(problem, /*is_backward=*/false);
  launch.add_inputs();
  launch.add_queue(ranks);
  launch.reserve_scratch(plan, launch.workgroups_for_queue(plan));
  launch.run(*opening, ranks ? problem.batch : 1);
  launch.run_from_queue(plan);
}

}  // namespace

void run_generated(const Problem& problem, const Results& results) {
  const bool has_values = problem.value_dim > 0;
  const at::Tensor output = has_values ? writable(results.output)
                                       : at::empty(problem.query.sizes(), problem.query.options());
  const at::Tensor logsumexp =
      results.logsumexp.is_contiguous()
          ? results.logsumexp
          : at::empty(results.logsumexp.sizes(), results.logsumexp.options());
  KernelLaunch launch(problem);
  launch.arguments.output = launch.rows("output", output, true);
  launch.arguments.logsumexp = launch.pointer("logsumexp", logsumexp, true);
  launch.arguments.residual.data = launch.pointer("residual", results.residual, true);
  bool keeps_residual = false;
  if (const auto decode = schedule_decode(problem)) {
    run_decode(problem, *decode, launch);
  } else {
    const auto tuned = tuned_forward_spec(problem);
    auto plan = tuned ? plan_for(*problem.gpu, *tuned) : nullptr;
    // On AMD the portable kernel may precede a one-pass backward too.
    keeps_residual = plan || (problem.gpu->vendor == Vendor::Amd && problem.head_dim == 128 &&
                              kernel_spec(problem).is_plain());
    if (plan && is_queued(*tuned)) {
      run_queued(problem, *plan, launch);
    } else {
      if (!plan) plan = plan_for(*problem.gpu, kernel_spec(problem));
      launch.add_inputs();
      launch.order_by_length();
      launch.run_on_tiles(*plan);
    }
  }

  if (results.residual.defined() && !keeps_residual) results.residual.fill_(kUnknownResidual);
  if (has_values && !output.is_same(results.output)) results.output.copy_(output);
  if (!logsumexp.is_same(results.logsumexp)) results.logsumexp.copy_(logsumexp);
}

}  // namespace sdpa_rocm
