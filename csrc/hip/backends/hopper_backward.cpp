// The backward pass of kernels/hopper, which adds dQ up with atomics.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include "backends.h"
#include "backward_redo.h"
#include "generated_schedule.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kEndingsPerWorkgroup = 8;

// Without a residual the deltas would take two more products, as in the portable kernels.
bool is_eligible(const Problem& problem, const Backward& backward, const Gradients& gradients) {
  return backward.saved.residual.defined() && suits_hopper(problem) &&
         kernel_spec(problem).is_plain() && gradients.query.defined() && gradients.key.defined() &&
         gradients.value.defined() && !at::globalContext().deterministicAlgorithms() &&
         std::min(problem.most_queries(), problem.most_keys()) > kLongestShortSequence;
}

}  // namespace

bool try_hopper(const Problem& problem, const Backward& backward, const Gradients& gradients) {
  if (!is_eligible(problem, backward, gradients)) return false;
  const auto plan_of = [&](std::string_view kind) {
    return plan_for(*problem.gpu, kernel_spec(problem, kind));
  };
  const auto for_all = plan_of("backward_hopper");
  if (!for_all) return false;
  const auto begin = plan_of("backward_begin"), end = plan_of("backward_end");
  const BackwardRedo redo(problem);

  const auto options = backward.saved.logsumexp.options();
  const at::Tensor shifts = at::empty(backward.saved.logsumexp.sizes(), options);
  const at::Tensor deltas = at::empty(shifts.sizes(), options);
  const at::Tensor accumulator = at::empty(problem.query.sizes(), options);
  KernelLaunch launch(problem);
  const int64_t workgroups = launch.workgroups_for_queue(*for_all, /*of_keys=*/true);
  launch.add_inputs();
  launch.add_backward(backward);
  launch.add_terms();
  launch.add_one_pass_terms(*begin, shifts, deltas);
  const Gradients written = launch.add_gradients(gradients);
  launch.arguments.accumulator = launch.rows("the accumulator", accumulator, true);
  int32_t* const counters = launch.add_queue(ranks_queue(problem, /*is_backward=*/true),
                                             workgroups + 2 * problem.batch * problem.heads);
  launch.arguments.tally = {.jobs = counters + workgroups,
                            .rows = counters,
                            .workgroups = static_cast<int32_t>(workgroups)};
  launch.reserve_scratch(*for_all, workgroups);

  launch.run_on_tiles(*begin);
  launch.run_from_queue(*for_all, /*of_keys=*/true);
  launch.run(*end, kEndingsPerWorkgroup * workgroups, /*starts_early=*/true);
  redo.run(launch);
  copy_wanted(written, gradients);
  return true;
}

}  // namespace sdpa_rocm
