#include "report.h"

#include <iostream>

#include "launch/plan.h"
#include "overrides.h"
#include "problem/tensor_checks.h"
#include "registration.h"
#include "runtime/settings.h"

namespace sdpa_rocm {
namespace {

std::atomic<Recorder> current_recorder;

void add_kernels(const Choice& choice, Names& names) {
  for (size_t index = 0; index < choice.kernels.size(); ++index) {
    if (index == choice.main) {
      for (const auto& file : choice.aiter.files) names.push_back(file->kernel.name());
    }
    names.push_back(choice.kernels[index].json());
  }
}

std::string described(const Problem& problem) {
  std::string words = c10::str(dtype_name(problem.query.scalar_type()), " D=", problem.head_dim);
  if (problem.value_dim != problem.head_dim) words += c10::str("/", problem.value_dim);
  words += c10::str(" H=", problem.heads, "/", problem.key_heads);
  if (problem.band.right == 0) words += " causal";
  if (problem.band.left || problem.band.right > 0) words += " window";
  if (problem.queries.is_padded() || (problem.keys.is_padded() && !problem.keys.paging))
    words += " padded";
  if (problem.is_step()) words += " packed";
  for (const std::string_view feature : problem.features) words += c10::str(" ", feature);
  return words;
}

Report report_of(const Call& call, const Problem& problem, const Pass& pass, const Choice& choice) {
  Names kernels, others, reasons;
  add_kernels(choice, kernels);
  for (const auto& [other, reason] : declined(problem, pass, kLooking, choice.tier)) {
    others.push_back(other);
    reasons.push_back(reason);
  }
  return {std::string(call.op()->name),
          std::string(name_of(choice.tier)),
          kernels,
          others,
          reasons,
          described(problem),
          {problem.sequences(), problem.queries.longest, problem.keys.longest},
          problem.gpu ? problem.gpu->architecture : ""};
}

// Its last two arguments are `wanted`, to ask about backward, and `every_choice`. The latter is for
// a bundle: the kernels are then those that any installation could run.
void explain(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op.schema(), *stack);
  if (call.op() == &kPaged) call.check_no_gradients(kPaged.name);
  const Problem problem = validate(call);
  const c10::IValue& wanted = call.arguments.end()[-2];
  const Pass pass = wanted.isNone() ? Pass{forced_backend(), wants_residual(call)}
                                    : backward_pass(wanted, wants_residual(call));
  Report report;
  if (call.arguments.back().toBool()) {
    for (const Choice& choice : every_choice(problem, pass))
      add_kernels(choice, std::get<2>(report));
  } else {
    report = report_of(call, problem, pass, choose(problem, pass, kLooking));
  }
  torch::jit::drop(*stack, call.arguments.size());
  std::apply([&](const auto&... fields) { torch::jit::push(*stack, fields...); }, report);
}

}  // namespace

void set_recorder(Recorder recorder) { current_recorder = recorder; }

bool is_recording() { return current_recorder != nullptr; }

void record(const Call& call, const Problem& problem, const Pass& pass, const Choice& choice) {
  if (const Recorder recorder = current_recorder) {
    recorder(report_of(call, problem, pass, choice), pass.is_backward);
  }
}

void record_stock(const std::string& call, at::IntArrayRef sizes, const Refusal& reason) {
  if (const Recorder recorder = current_recorder) {
    recorder(
        {std::string(kAttention.name), "stock", {}, {"sdpa_rocm"}, {reason}, call, sizes.vec(), ""},
        false);
  }
}

void log_declined_asm(const Problem& problem, const Pass& pass, const Choice& choice) {
  if (choice.kernels.empty() || choice.tier == Tier::Asm || problem.gpu->vendor != Vendor::Amd ||
      pass.forced == Backend::Generated || !is_on(kLogSetting)) {
    return;
  }
  static std::mutex mutex;
  static std::set<std::string> logged;
  const Refusal reason = declined(problem, pass, kLooking, choice.tier).front().second;
  const std::lock_guard lock(mutex);
  if (logged.insert(reason).second)
    std::cerr << "sdpa_rocm: backward declined asm: " + reason + "\n";
}

TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) {
  implement<explain>(library, kExplainingOperators, {Key::CompositeExplicitAutograd});
}

}  // namespace sdpa_rocm
