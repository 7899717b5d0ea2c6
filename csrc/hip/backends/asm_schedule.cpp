#include "asm_schedule.h"

#include "problem/results.h"
#include "problem/tensor_checks.h"

namespace sdpa_rocm {
namespace {

Layout default_output_layout(const Problem& problem) {
  return {{problem.batch, problem.heads, problem.queries, problem.value_dim},
          dense_strides(problem, problem.query, problem.value_dim)};
}

AsmKind kind_of(const Problem& problem, bool is_causal, bool is_grouped) {
  return {problem.gpu->architecture,
          problem.gpu->is_mi308,
          problem.head_dim,
          problem.value_dim,
          is_causal,
          is_grouped};
}

std::optional<Refusal> kind_refusal(const Problem& problem) {
  if (!find_asm_kernel(kind_of(problem, false, false))) {
    return c10::str("AITER has no kernel for D ", problem.head_dim, " and Dv ", problem.value_dim,
                    " on ", problem.gpu->architecture);
  }
  if (problem.query.scalar_type() != at::kBFloat16) {
    return c10::str("AITER's kernels take bfloat16, got ", dtype_name(problem.query.scalar_type()));
  }
  return std::nullopt;
}

std::optional<Refusal> layout_refusal(const Problem& problem) {
  if (auto reason = input_refusal(problem)) return reason;
  return span_refusal("the output", default_output_layout(problem));
}

std::optional<Refusal> quirk_refusal(const Problem& problem, const AsmFile& file) {
  if (!file.kernel.is_gfx1250()) return std::nullopt;
  if (file.needs_whole_key_tiles && problem.keys % 256 != 0) {
    return "this release of AITER's kernel needs Sk to be a multiple of 256";
  }
  const int64_t row = std::max(Layout(problem.key).row, Layout(problem.value).row);
  if (file.needs_near_keys && (problem.keys + kRowsPastTheEnd) * row > INT32_MAX) {
    return "this release of AITER's kernel needs the keys of a head to span under 2 GiB";
  }
  return std::nullopt;
}

int64_t elements_per_launch(const Problem& problem, const Layout& output) {
  const Layout query(problem.query), key(problem.key), value(problem.value);
  int64_t count = std::min(problem.batch, kLargestGridSide);
  if (has_device_lengths(problem)) {
    if (!query.shares_starts_with(output) || !key.shares_starts_with(value)) return 1;
    // The logsumexp is addressed by the output's starts, in each head.
    const int64_t starts = output.batch / output.row;
    if (starts < problem.heads * problem.queries) {
      count = std::min(count, kOffsetLimit / (4 * problem.heads * std::max<int64_t>(starts, 1)));
    }
  }
  for (const Layout& layout : {query, key, value, output})
    count = std::min(count, layout.elements_in_reach());
  return std::max<int64_t>(count, 1);
}

}  // namespace

std::variant<AsmSchedule, Refusal> schedule_asm(const Problem& problem, bool must_be_faster) {
  if (auto reason = kind_refusal(problem)) return *reason;
  if (auto reason = feature_refusal(problem)) return *reason;
  if (auto reason = layout_refusal(problem)) return *reason;

  AsmSchedule schedule{.elements_per_launch =
                           elements_per_launch(problem, default_output_layout(problem))};
  if (must_be_faster) {
    if (problem.keeps_residual) {
      return "gradients are wanted, and its forward keeps no residual, which backward would spend "
             "two more products on";
    }
    if (auto reason = speed_refusal(problem, schedule.elements_per_launch)) return *reason;
  }

  const RowRuns runs = row_runs(problem);
  schedule.dense = runs.dense;
  for (const bool is_causal : {true, false}) {
    if (!(is_causal ? runs.has_causal : runs.has_plain)) continue;
    auto& file = is_causal ? schedule.causal : schedule.plain;
    file = asm_file(*find_asm_kernel(kind_of(problem, is_causal, !runs.dense)));
    if (file->refusal) return *file->refusal;
    if (auto reason = quirk_refusal(problem, *file)) return *reason;
  }
  return schedule;
}

int64_t elements_per_launch_into(const Problem& problem, const at::Tensor& output) {
  return tensor_refusal("output", output) ? 0 : elements_per_launch(problem, Layout(output));
}

KernelSpec asm_prepare_spec() { return {.kind = "asm_prepare"}; }

KernelSpec asm_finish_spec(const Problem& problem) {
  return {.head_dim = problem.head_dim, .value_dim = problem.value_dim, .kind = "asm_finish"};
}

}  // namespace sdpa_rocm
