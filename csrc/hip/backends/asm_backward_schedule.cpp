#include "asm_backward_schedule.h"

#include <ATen/Context.h>

#include <numeric>

#include "asm_rows.h"
#include "problem/tensor_checks.h"

namespace sdpa_rocm {
namespace {

std::optional<Refusal> kind_refusal(const Problem& problem, const AsmKind& plain) {
  const at::ScalarType type = problem.query.scalar_type();
  if (type != at::kFloat && find_asm_kernel(plain)) return std::nullopt;
  return c10::str("AITER has no backward kernel for ", dtype_name(type), " with D ",
                  problem.head_dim, " and Dv ", problem.value_dim, " on ", plain.architecture);
}

// Whether the first row with keys sees exactly one, as a top-left kernel has it.
bool starts_on_the_diagonal(const Problem& problem, const RowRuns& runs) {
  if (const auto& split = runs.dense) {
    return split->diagonal_keys == split->diagonal_end - split->empty_end;
  }
  return !problem.diagonal_offsets.defined() && !problem.band.bottom_right &&
         problem.band.right == 0;
}

// 0 if not even one element is in reach.
int64_t elements_per_launch(const Problem& problem, const Gradients& gradients) {
  const int64_t accumulator_bytes =
      (problem.heads * problem.queries + kRowsPastTheEnd) * problem.head_dim * sizeof(float);
  int64_t count = std::min({problem.batch, kLargestGridSide, kOffsetLimit / accumulator_bytes});
  // A copy of an input is laid out like its gradient.
  for (const at::Tensor* tensor : {&problem.query, &problem.key, &problem.value, &gradients.query,
                                   &gradients.key, &gradients.value}) {
    if (tensor_refusal("a gradient", *tensor)) return 0;
    count = std::min(count, Layout(*tensor).elements_in_reach());
  }
  for (; count > 0; count /= 2) {
    const Layout parts({count, problem.heads, problem.keys, problem.head_dim},
                       strides_of_parts(problem, gradients.key, count, /*is_grouped=*/true));
    if ((count - 1) * parts.batch + parts.element_span < kOffsetLimit) break;
  }
  return count;
}

}  // namespace

std::array<int64_t, 4> strides_of_parts(const Problem& problem, const at::Tensor& grad_key,
                                        int64_t elements, bool is_grouped) {
  // In units of one head's keys, element b starts at b * step and head h lies h * gap further.
  // No two meet if the gap is at least the count of elements and shares no factor with the step.
  const int64_t head = problem.keys * problem.head_dim;
  const bool shares_starts = is_grouped && elements > 1;
  const int64_t step = shares_starts ? grad_key.stride(0) / row_stride(grad_key) / problem.keys : 1;
  int64_t gap = elements;
  while (std::gcd(gap, step) > 1) ++gap;
  return {step * head, gap * head, problem.head_dim, 1};
}

std::variant<AsmBackwardSchedule, Refusal> schedule_asm_backward(const Problem& problem,
                                                                 const Gradients& gradients,
                                                                 bool must_be_faster) {
  AsmKind kind{.architecture = problem.gpu->architecture,
               .head_dim = problem.head_dim,
               .value_dim = problem.value_dim,
               .is_backward = true,
               .is_fp16 = problem.query.scalar_type() == at::kHalf};
  if (auto reason = kind_refusal(problem, kind)) return *reason;
  if (auto reason = feature_refusal(problem)) return *reason;
  if (at::globalContext().deterministicAlgorithms()) {
    return "AITER's kernels add up dQ in no fixed order, and deterministic algorithms are on";
  }
  if (!gradients.query.defined() || !gradients.key.defined() || !gradients.value.defined()) {
    return "AITER's kernels compute all of dQ, dK and dV, and not all are wanted";
  }
  // They tell a layout from its strides, which one row leaves ambiguous.
  if (problem.queries == 1) return "AITER's backward kernels need more than one row";
  if (auto reason = input_refusal(problem)) return *reason;

  const RowRuns runs = row_runs(problem);
  kind.is_grouped = !runs.dense;
  kind.is_causal = runs.has_causal;
  kind.is_top_left = runs.has_causal && runs.has_plain;
  if (kind.is_top_left && !starts_on_the_diagonal(problem, runs)) {
    return "AITER's backward kernels need a diagonal through the first key or the last";
  }
  AsmBackwardSchedule schedule{
      .first_row = runs.dense ? runs.dense->empty_end : 0,
      .keys = runs.dense && runs.has_causal ? runs.dense->diagonal_keys : problem.keys,
      .elements_per_launch = elements_per_launch(problem, gradients)};
  const AsmKernel* kernel = find_asm_kernel(kind);
  if (kind.architecture == "gfx1250" &&
      (!kernel || schedule.first_row > 0 || problem.queries != schedule.keys ||
       schedule.keys % kernel->tile_rows != 0)) {
    return "AITER's backward kernels for gfx1250 need Sq = Sk, a multiple of 128";
  }
  if (schedule.elements_per_launch == 0) {
    return "the gradients of one batch element are beyond the reach of 32-bit offsets";
  }
  if (must_be_faster) {
    if (auto reason = speed_refusal(problem, schedule.elements_per_launch)) return *reason;
    if (problem.most_keys() <= kLongestShortSequence) {
      return c10::str("it is not expected to be faster for Sk up to ", kLongestShortSequence);
    }
  }
  schedule.file = asm_file(*kernel);
  const bool ends_in_a_part_tile =
      schedule.keys > kernel->tile_rows && schedule.keys % kernel->tile_rows != 0;
  if (!kind.is_grouped && !schedule.file->refusal && schedule.file->needs_whole_key_tiles &&
      ends_in_a_part_tile) {
    kind.is_grouped = true;
    schedule = {asm_file(*find_asm_kernel(kind)), 0, problem.keys, schedule.elements_per_launch};
  }
  if (schedule.file->refusal) return *schedule.file->refusal;
  return schedule;
}

}  // namespace sdpa_rocm
