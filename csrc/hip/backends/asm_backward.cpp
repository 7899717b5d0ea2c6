// Carries out an AsmBackwardSchedule.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "asm_operands.h"
#include "backends.h"
#include "backward_redo.h"
#include "runtime/devices.h"

namespace sdpa_rocm {
namespace {

// Everything is loaded before anything is launched, so that a failure leaves nothing half done.
struct Plans {
  std::shared_ptr<const AsmPlan> kernel;
  std::shared_ptr<const Plan> prepare, row_terms, grad_query, grad_keys;
  std::shared_ptr<const Plan> exact_deltas;  // two more products, if there is no residual
  BackwardRedo redo;
};

Plans load_plans(const Problem& problem, const std::shared_ptr<const AsmFile>& file,
                 const Backward& backward) {
  const Gpu& gpu = *problem.gpu;
  const auto helper = [&](std::string_view kind) {
    return plan_for(gpu, {.head_dim = problem.head_dim,
                          .value_dim = problem.value_dim,
                          .dtype = file->kernel.is_fp16 ? "fp16" : "bf16",
                          .kind = kind});
  };
  return {asm_plan(gpu, file),
          file->kernel.is_grouped ? plan_for(gpu, asm_prepare_spec()) : nullptr,
          helper("backward_asm_rows"),
          helper(file->kernel.is_gfx1250() ? "backward_asm_unshuffle" : "backward_asm_query"),
          helper("backward_asm_keys"),
          backward.saved.residual.defined()
              ? nullptr
              : plan_for(gpu, kernel_spec(problem, "backward_deltas")),
          BackwardRedo(problem)};
}

// If a head or batch stride of Q or dO, as a signed number, is at most the row stride, gfx950's
// kernels take that dimension to lie within a row, and shorten their range by its offset.
bool keeps_its_range(const at::Tensor& tensor) {
  int64_t within_a_row = tensor.size(3);
  for (const int dim : {0, 1}) {
    const int64_t stride = used_stride(tensor, dim);
    if (stride * tensor.element_size() > std::numeric_limits<int32_t>::max()) return false;
    if (stride <= row_stride(tensor)) within_a_row += (tensor.size(dim) - 1) * stride;
  }
  return within_a_row <= row_stride(tensor);
}

bool is_readable_with(const at::Tensor& gradient, const at::Tensor& tensor, bool is_grouped) {
  return !tensor_refusal("", tensor) && Layout(tensor).elements_in_reach() >= tensor.size(0) &&
         (!is_grouped || Layout(tensor).shares_starts_with(Layout(gradient)));
}

// Copies each input that a kernel cannot read along with the dense gradients, into their layout.
void make_readable(Problem& problem, at::Tensor& grad_output, const Gradients& gradients,
                   bool is_grouped) {
  const auto copy = [](at::Tensor& tensor, const at::Tensor& like) {
    tensor = at::empty_strided(tensor.sizes(), like.strides(), tensor.options()).copy_(tensor);
  };
  for (at::Tensor* rows : {&problem.query, &grad_output}) {
    if (!is_readable_with(gradients.query, *rows, is_grouped) || !keeps_its_range(*rows)) {
      copy(*rows, gradients.query);
    }
  }
  for (at::Tensor* keys : {&problem.key, &problem.value}) {
    if (!is_readable_with(gradients.key, *keys, is_grouped)) copy(*keys, gradients.key);
  }
}

// What the kernel reads and writes besides the inputs. The first three lack the rows before the
// schedule's first. The last two are the gradients themselves where they can be.
struct Workspace {
  at::Tensor shifts, deltas, accumulator, key_parts, value_parts;
};

Workspace allocate_workspace(const Problem& problem, const AsmBackwardSchedule& schedule,
                             const Gradients& gradients) {
  const bool is_grouped = schedule.file->kernel.is_grouped;
  const int64_t rows = problem.queries - schedule.first_row, width = problem.head_dim;
  // A grouped kernel steps through the row terms by the query's starts.
  const bool is_head_first = is_grouped && rows_per_element(problem.query) == rows;
  const int64_t batch = is_head_first ? rows : problem.heads * rows;
  const int64_t head = is_head_first ? problem.batch * rows : rows;
  const auto floats = problem.query.options().dtype(at::kFloat);
  const auto terms = [&] {
    return at::empty_strided({problem.batch, problem.heads, rows}, {batch, head, 1}, floats);
  };
  const bool needs_parts =
      problem.heads > problem.key_heads ||
      (is_grouped && !Layout(gradients.value).shares_starts_with(Layout(gradients.key)));
  const auto parts_of = [&](const at::Tensor& gradient) {
    if (!needs_parts) return gradient;
    return at::empty_strided({problem.batch, problem.heads, problem.keys, width},
                             strides_of_parts(problem, gradients.key, problem.batch, is_grouped),
                             gradient.options());
  };
  return {terms(), terms(),
          at::empty_strided({problem.batch, problem.heads, rows, width},
                            {batch * width, head * width, width, 1}, floats),
          parts_of(gradients.key), parts_of(gradients.value)};
}

// A single row that is left of many keeps their stride, which keeps_its_range() went by.
AsmRows given_asm_rows(const at::Tensor& all, const at::Tensor& given) {
  AsmRows rows = asm_rows(all);
  rows.data = given.const_data_ptr();
  return rows;
}

void launch_kernel(const Problem& problem, const AsmBackwardSchedule& schedule, const Plans& plans,
                   const at::Tensor& all_grad_output, const Workspace& workspace) {
  const auto given_rows = [&](const at::Tensor& all) {
    return part(all, 2, schedule.first_row, problem.queries);
  };
  const at::Tensor query = given_rows(problem.query), grad_output = given_rows(all_grad_output);
  const at::Tensor groups =
      plans.prepare ? prepare_groups(problem, *plans.prepare, query).both : at::Tensor();
  const LaunchTensor tensors[] = {launch_tensor("query", query),
                                  launch_tensor("key", problem.key),
                                  launch_tensor("value", problem.value),
                                  launch_tensor("grad_output", grad_output),
                                  launch_tensor("the shifts", workspace.shifts),
                                  launch_tensor("the deltas", workspace.deltas),
                                  launch_tensor("the accumulator", workspace.accumulator, true),
                                  launch_tensor("grad_key", workspace.key_parts, true),
                                  launch_tensor("grad_value", workspace.value_parts, true),
                                  launch_tensor("the groups", groups)};
  const AsmBackwardCall call{
      .query = given_asm_rows(problem.query, query),
      .key = asm_rows(problem.key),
      .value = asm_rows(problem.value),
      .grad_output = given_asm_rows(all_grad_output, grad_output),
      .grad_key = asm_rows(workspace.key_parts),
      .grad_value = asm_rows(workspace.value_parts),
      .shifts = workspace.shifts.const_data_ptr(),
      .deltas = workspace.deltas.const_data_ptr(),
      .accumulator = workspace.accumulator.const_data_ptr(),
      .terms_head = static_cast<uint32_t>(workspace.shifts.stride(1) * sizeof(float)),
      .batch = static_cast<uint32_t>(asm_sequences(problem)),
      .heads = static_cast<uint32_t>(problem.heads),
      .heads_per_key_head = static_cast<uint32_t>(problem.heads / problem.key_heads),
      .queries = static_cast<uint32_t>(query.size(2)),
      .keys = static_cast<uint32_t>(std::min(schedule.keys, problem.most_keys())),
      .scale = static_cast<float>(problem.scale),
      .groups = asm_groups(groups),
  };
  launch_asm(*problem.gpu, *schedule.file, *plans.kernel, call, current_stream(query.device()),
             tensors);
}

void move_back(const void*& floats, int64_t count) {
  floats = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(floats) - count * sizeof(float));
}

void run_elements(Problem problem, const AsmBackwardSchedule& schedule, const Plans& plans,
                  Backward backward, const Gradients& gradients) {
  const bool is_grouped = schedule.file->kernel.is_grouped;
  make_readable(problem, backward.grad_output, gradients, is_grouped);
  const Workspace workspace = allocate_workspace(problem, schedule, gradients);

  KernelLaunch helpers(problem);
  KernelArguments& arguments = helpers.arguments;
  helpers.add_inputs();
  helpers.add_backward(backward);
  helpers.add_one_pass_terms(*plans.row_terms, workspace.shifts, workspace.deltas);
  arguments.accumulator = helpers.rows("the accumulator", workspace.accumulator, true);
  // The helpers count all rows, and touch these three only in those that have keys.
  move_back(arguments.shifts.data, schedule.first_row);
  move_back(arguments.deltas.data, schedule.first_row);
  move_back(arguments.accumulator.data, schedule.first_row * problem.head_dim);
  arguments.grad_query = helpers.rows("grad_query", gradients.query, true);
  arguments.grad_key = helpers.rows("grad_key", gradients.key, true);
  arguments.grad_value = helpers.rows("grad_value", gradients.value, true);
  const bool has_parts = !workspace.key_parts.is_same(gradients.key);
  if (has_parts) {
    arguments.key_parts = helpers.rows("the parts of grad_key", workspace.key_parts);
    arguments.value_parts = helpers.rows("the parts of grad_value", workspace.value_parts);
  }

  if (plans.exact_deltas) {
    helpers.add_terms();
    helpers.run_on_tiles(*plans.exact_deltas);
  }
  helpers.run_on_tiles(*plans.row_terms);
  launch_kernel(problem, schedule, plans, backward.grad_output, workspace);
  helpers.run_on_tiles(*plans.grad_query);
  if (has_parts || is_grouped || schedule.keys < problem.keys) {
    helpers.run_on_tiles(*plans.grad_keys, /*of_keys=*/true);
  }
  if (!plans.exact_deltas) helpers.add_terms();
  plans.redo.run(helpers);
}

}  // namespace

void run_asm(const Problem& given, const AsmBackwardSchedule& schedule, const Backward& backward,
             const Gradients& gradients) {
  const Plans plans = load_plans(given, schedule.file, backward);
  const Problem problem = with_readable_lengths(given);
  for (int64_t begin = 0; begin < problem.batch; begin += schedule.elements_per_launch) {
    const int64_t end = begin + schedule.elements_per_launch;
    const auto share = [&](const at::Tensor& tensor) { return part(tensor, 0, begin, end); };
    run_elements(elements_of(problem, begin, end), schedule, plans,
                 {{share(backward.saved.output), share(backward.saved.logsumexp),
                   share(backward.saved.residual)},
                  share(backward.grad_output),
                  share(backward.grad_logsumexp)},
                 {share(gradients.query), share(gradients.key), share(gradients.value)});
  }
}

}  // namespace sdpa_rocm
