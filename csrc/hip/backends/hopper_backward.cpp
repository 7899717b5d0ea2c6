// The backward pass of kernels/hopper, which adds dQ up with atomics.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include "backends.h"
#include "kernel_launch.h"

namespace sdpa_rocm {
namespace {

// Up to here a call is cheap either way, and the portable kernels' deltas are exact.
constexpr int64_t kLongestShortSequence = 128;
constexpr int64_t kSharedBytes = 227 << 10;  // of one multiprocessor
// The queue counts in 32 bits, and a tile has at least 64 keys.
constexpr int64_t kMostKeysOfAllHeads = int64_t{1} << 36;

bool is_eligible(const Problem& problem, const KernelSpec& spec, const Gradients& gradients) {
  const bool is_built = problem.gpu->architecture == "sm_90" && spec.is_plain();
  const int64_t keys = problem.batch * problem.keys + 128 * problem.sequences();
  return is_built && gradients.query.defined() && gradients.key.defined() &&
         gradients.value.defined() && !at::globalContext().deterministicAlgorithms() &&
         std::min(problem.most_queries(), problem.most_keys()) > kLongestShortSequence &&
         problem.key_heads * keys < kMostKeysOfAllHeads;
}

}  // namespace

bool try_hopper(const Problem& problem, const Backward& backward, const Gradients& gradients) {
  KernelSpec spec = kernel_spec(problem);
  if (!is_eligible(problem, spec, gradients)) return false;
  const auto plan_of = [&](std::string_view kind) {
    spec.kind = kind;
    return plan_for(*problem.gpu, spec);
  };
  const auto for_all = plan_of("backward_hopper");
  if (!for_all) return false;
  const auto begin = plan_of("backward_begin"), end = plan_of("backward_end");

  const auto options = backward.saved.logsumexp.options();
  const at::Tensor shifts = at::empty(backward.saved.logsumexp.sizes(), options);
  const at::Tensor deltas = at::empty(shifts.sizes(), options);
  const at::Tensor accumulator = at::empty(problem.query.sizes(), options);
  const at::Tensor queue = at::empty({1}, options.dtype(at::kInt));
  KernelLaunch launch(problem);
  launch.add_inputs();
  launch.add_backward(backward, shifts, deltas);
  const Gradients written = launch.add_gradients(gradients);
  launch.arguments.accumulator = launch.rows("the accumulator", accumulator, true);
  launch.arguments.queue.taken = launch.pointer("the queue", queue, true);

  launch.run_on_tiles(*begin);
  launch.set_slice(0, problem.batch * problem.key_heads, problem.key_heads);
  // As many workgroups as are resident at once.
  launch.run(*for_all, problem.gpu->compute_units * (kSharedBytes / for_all->shape.shared_bytes));
  launch.run_on_tiles(*end);
  copy_wanted(written, gradients);
  return true;
}

}  // namespace sdpa_rocm
