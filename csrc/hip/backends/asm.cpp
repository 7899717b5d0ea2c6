// Carries out an AsmSchedule.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full.h>

#include "asm_operands.h"
#include "backends.h"
#include "kernel_launch.h"
#include "runtime/devices.h"

namespace sdpa_rocm {
namespace {

// Everything is loaded before anything is launched, so that a failure leaves nothing half done.
struct Plans {
  std::shared_ptr<const AsmPlan> causal, plain;
  std::shared_ptr<const Plan> prepare, finish;
};

Plans load_plans(const Problem& problem, const AsmSchedule& schedule) {
  const Gpu& gpu = *problem.gpu;
  return {schedule.causal ? asm_plan(gpu, schedule.causal) : nullptr,
          schedule.plain ? asm_plan(gpu, schedule.plain) : nullptr,
          schedule.dense ? nullptr : plan_for(gpu, asm_prepare_spec()),
          plan_for(gpu, asm_finish_spec(problem))};
}

// The kernel computes rows `begin` to `end` from the first `keys` keys, or what `groups` says.
struct Share {
  int64_t begin, end, keys;
  at::Tensor groups;
};

void launch(const Problem& problem, const AsmFile& file, const AsmPlan& plan,
            const Results& results, const Share& share) {
  const at::Tensor query = part(problem.query, 2, share.begin, share.end);
  const at::Tensor key = part(problem.key, 2, 0, share.keys);
  const at::Tensor value = part(problem.value, 2, 0, share.keys);
  const at::Tensor output = part(results.output, 2, share.begin, share.end);
  const at::Tensor logsumexp = part(results.logsumexp, 2, share.begin, share.end);
  at::Tensor sinks;
  if (takes_sinks(file.kernel)) {
    sinks = at::full({problem.heads}, -std::numeric_limits<float>::infinity(), logsumexp.options());
  }
  const LaunchTensor tensors[] = {launch_tensor("query", query),
                                  launch_tensor("key", key),
                                  launch_tensor("value", value),
                                  launch_tensor("output", output, true),
                                  launch_tensor("logsumexp", logsumexp, true),
                                  launch_tensor("the groups", share.groups),
                                  launch_tensor("the sinks", sinks)};

  AsmCall call{
      .query = asm_rows(query),
      .key = asm_rows(key),
      .value = asm_rows(value),
      .output = asm_rows(output),
      .logsumexp = logsumexp.mutable_data_ptr(),
      .logsumexp_head = static_cast<uint32_t>(logsumexp.stride(1) * sizeof(float)),
      .batch = static_cast<uint32_t>(asm_sequences(problem)),
      .heads = static_cast<uint32_t>(problem.heads),
      .heads_per_key_head = static_cast<uint32_t>(problem.heads / problem.key_heads),
      .queries = static_cast<uint32_t>(std::min(share.end - share.begin, problem.most_queries())),
      .keys = static_cast<uint32_t>(share.keys),
      .scale = static_cast<float>(problem.scale),
      .groups = asm_groups(share.groups),
      .sinks = sinks.defined() ? sinks.const_data_ptr() : nullptr,
  };
  launch_asm(*problem.gpu, file, plan, call, current_stream(query.device()), tensors);
}

// A grouped kernel steps through the logsumexp by the output's starts. That is the order of the
// result if the heads of an element lie together, and otherwise needs a buffer of its own.
at::Tensor logsumexp_for_kernels(const Problem& problem, bool is_grouped, const Results& results) {
  const int64_t together = problem.heads * problem.queries;
  const int64_t starts =
      is_grouped && problem.batch > 1 ? rows_per_element(results.output) : together;
  const auto sizes = results.logsumexp.sizes();
  if (starts == together)
    return results.logsumexp.as_strided(sizes, {together, problem.queries, 1});
  const int64_t head = starts > together ? problem.queries : problem.batch * starts;
  return at::empty_strided(sizes, {starts, head, 1}, results.logsumexp.options());
}

void finish(const Problem& problem, const Plan& plan, const at::Tensor& written,
            const Results& results) {
  KernelLaunch launch(problem);
  launch.add_inputs();
  launch.arguments.output = launch.rows("output", results.output, true);
  launch.arguments.logsumexp = launch.pointer("logsumexp", results.logsumexp, true);
  launch.arguments.written = launch.row_values("the kernels' logsumexp", written);
  launch.run_on_tiles(plan);
}

void run_elements(const Problem& problem, const AsmSchedule& schedule, const Plans& plans,
                  const Results& results) {
  Share causal{0, problem.queries, problem.keys}, plain = causal;
  if (const auto& split = schedule.dense) {
    causal = {split->empty_end, split->diagonal_end, split->diagonal_keys};
    plain.begin = split->diagonal_end;
  } else {
    const Groups groups = prepare_groups(problem, *plans.prepare, results.output);
    causal.groups = groups.causal;
    plain.groups = groups.plain;
  }
  const Results written{results.output, logsumexp_for_kernels(problem, !schedule.dense, results)};
  if (plans.causal) launch(problem, *schedule.causal, *plans.causal, written, causal);
  if (plans.plain) launch(problem, *schedule.plain, *plans.plain, written, plain);
  finish(problem, *plans.finish, written.logsumexp, results);
}

}  // namespace

void run_asm(const Problem& given, const AsmSchedule& schedule, const Results& results) {
  const Plans plans = load_plans(given, schedule);
  const Problem problem = with_readable_lengths(given);
  Results used = results;
  int64_t step = elements_per_launch_into(problem, results.output);
  if (step < schedule.elements_per_launch) {
    used.output = allocate_output(problem);
    step = schedule.elements_per_launch;
  }
  if (!results.logsumexp.is_contiguous()) {
    used.logsumexp = at::empty(results.logsumexp.sizes(), results.logsumexp.options());
  }
  for (int64_t begin = 0; begin < problem.batch; begin += step) {
    const int64_t end = begin + step;
    run_elements(elements_of(problem, begin, end), schedule, plans,
                 {part(used.output, 0, begin, end), part(used.logsumexp, 0, begin, end)});
  }
  if (!used.output.is_same(results.output)) results.output.copy_(used.output);
  if (!used.logsumexp.is_same(results.logsumexp)) results.logsumexp.copy_(used.logsumexp);
}

}  // namespace sdpa_rocm
