// The CPU and GPU kernels of the operators: validate, select, run.
#include <ATen/ops/empty.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include "backends/backends.h"
#include "backends/decode_schedule.h"
#include "backends/generated_schedule.h"
#include "choices.h"
#include "signatures.h"
#include "training.h"

namespace sdpa_rocm {
namespace {

using Strings = std::vector<std::string>;

void run(const Selection& selection, const Problem& problem, const Results& results) {
  if (!problem.has_rows()) return;
  // The ATen calls of a backend are an implementation detail, which autocast must not reach.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  switch (selection.backend) {
    case Backend::Generated:
      return run_generated(problem, results);
    case Backend::Reference:
      return run_reference(problem, results);
    case Backend::Cpu:
      return run_cpu(problem, results);
    case Backend::Asm:
      return run_asm(problem, *selection.asm_schedule, results);
  }
}

Strings generated_kernels_of(const Problem& problem) {
  Strings kernels;
  if (const auto decode = schedule_decode(problem)) {
    kernels.push_back(decode->spec.json());
    if (decode->segments > 1) kernels.push_back(decode->join_spec().json());
    return kernels;
  }
  if (const auto ordering = ordering_spec(problem)) kernels.push_back(ordering->json());
  const std::string portable = kernel_spec(problem).json();
  const auto tuned = tuned_forward_spec(problem);
  const std::string before = tuned && is_queued(*tuned) ? opening_spec().json() + ", " : "";
  kernels.push_back(tuned ? c10::str("[\"", problem.gpu->architecture, "\", ", before,
                                     tuned->json(), ", ", portable, "]")
                          : portable);
  return kernels;
}

// In JSON: the spec of a generated kernel; the chip, a tuned spec and the one that stands in for
// it; or the name of one of AITER's kernels.
Strings kernels_of(const Selection& selection, const Problem& problem) {
  if (selection.backend == Backend::Generated && problem.has_rows()) {
    return generated_kernels_of(problem);
  }
  Strings kernels;
  if (const auto& schedule = selection.asm_schedule) {
    if (!schedule->dense) kernels.push_back(asm_prepare_spec().json());
    for (const auto& file : {schedule->causal, schedule->plain}) {
      if (file) kernels.push_back('"' + file->kernel.name + '"');
    }
    kernels.push_back(asm_finish_spec(problem).json());
  }
  return kernels;
}

template <typename AnyCall>
Results attend(const AnyCall& call, bool keeps_residual = false) {
  const auto adopted = adopt(choices_in_force());
  Problem problem = validate(call);
  problem.keeps_residual = keeps_residual;
  const Selection selection = select_backend(problem, forced_backend());
  Results results = allocate_results(problem);
  if (keeps_residual) {
    results.residual = at::empty(results.output.sizes(), results.output.options().dtype(at::kChar));
    if (selection.backend != Backend::Generated) results.residual.fill_(kUnknownResidual);
  }
  run(selection, problem, results);
  return results;
}

template <typename... Arguments>
struct Kernels {
  static std::tuple<at::Tensor, at::Tensor> attention(Arguments... arguments) {
    Results results = attend(Call{arguments...});
    return {std::move(results.output), std::move(results.logsumexp)};
  }

  static std::tuple<at::Tensor, at::Tensor, at::Tensor> forward(Arguments... arguments) {
    Results results = attend(Call{arguments...}, /*keeps_residual=*/true);
    return {std::move(results.output), std::move(results.logsumexp), std::move(results.residual)};
  }

  static void attention_out(Arguments... arguments, const at::Tensor& output,
                            const at::Tensor& logsumexp) {
    const auto adopted = adopt(choices_in_force());
    const Call call{arguments...};
    const Problem problem = validate(call);
    const Results results{output, logsumexp};
    check_results(call, problem, results);
    const Selection selection = select_backend(problem, forced_backend());
    // First, because it throws for an inference tensor outside inference mode.
    output.unsafeGetTensorImpl()->bump_version();
    logsumexp.unsafeGetTensorImpl()->bump_version();
    run(selection, problem, results);
  }

  static std::tuple<std::string, Strings, Strings, Strings> explain(Arguments... arguments) {
    Problem problem = validate(Call{arguments...});
    problem.keeps_residual = wants_residual({c10::IValue(arguments)...});
    const Selection selection = select_backend(problem, forced_backend());
    Strings names, reasons;
    for (const auto& [declined, reason] : declined_backends(problem, selection.backend)) {
      names.emplace_back(backend_name(declined));
      reasons.push_back(reason);
    }
    return {std::string(backend_name(selection.backend)), kernels_of(selection, problem), names,
            reasons};
  }
};

template <typename... Arguments>
struct PackedKernel {
  static std::tuple<at::Tensor, at::Tensor> attention(Arguments... arguments) {
    const Results results = attend(PackedCall{arguments...});
    return {as_tokens(results.output), results.logsumexp.squeeze(0)};
  }

  static std::tuple<at::Tensor, at::Tensor, at::Tensor> forward(Arguments... arguments) {
    const Results results = attend(PackedCall{arguments...}, /*keeps_residual=*/true);
    return {as_tokens(results.output), results.logsumexp.squeeze(0), results.residual.squeeze(0)};
  }
};

template <typename... Arguments>
struct PagedKernel {
  static std::tuple<at::Tensor, at::Tensor> attention(Arguments... arguments) {
    Results results = attend(PagedCall{arguments...});
    return {std::move(results.output), std::move(results.logsumexp)};
  }
};

using Attention = WithPaddedArguments<Kernels>;

void register_attention(torch::Library& library) {
  library.impl("attention", TORCH_FN(Attention::attention));
  library.impl("attention.out", TORCH_FN(Attention::attention_out));
  library.impl("varlen_attention", TORCH_FN(WithPackedArguments<PackedKernel>::attention));
  library.impl("paged_attention", TORCH_FN(WithPagedArguments<PagedKernel>::attention));
}

void register_training(torch::Library& library) {
  library.impl("attention_forward", TORCH_FN(Attention::forward));
  library.impl("varlen_attention_forward", TORCH_FN(WithPackedArguments<PackedKernel>::forward));
}

}  // namespace

// ROCm builds of PyTorch use the CUDA key too.
TORCH_LIBRARY_IMPL(sdpa_rocm, CUDA, library) { register_attention(library); }
TORCH_LIBRARY_IMPL(sdpa_rocm, CPU, library) { register_attention(library); }
TORCH_LIBRARY_IMPL(_sdpa_rocm, CUDA, library) { register_training(library); }
TORCH_LIBRARY_IMPL(_sdpa_rocm, CPU, library) { register_training(library); }

TORCH_LIBRARY_IMPL(_sdpa_rocm, CompositeExplicitAutograd, library) {
  library.impl("explain", TORCH_FN(Attention::explain));
}

}  // namespace sdpa_rocm
