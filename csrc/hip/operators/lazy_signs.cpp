// Views that negate or conjugate lazily. PyTorch's own handling copies them before their memory is
// checked, and corrupts the stack when an operator that writes returns nothing.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "boxed_checks.h"

namespace sdpa_rocm {
namespace {

void resolve_inputs(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_memory_of_arguments(op, *stack);
  auto argument = stack->end() - static_cast<ptrdiff_t>(op.schema().arguments().size());
  for (const c10::Argument& parameter : op.schema().arguments()) {
    c10::IValue& value = *argument++;
    if (!value.isTensor() || !(value.toTensor().is_neg() || value.toTensor().is_conj())) continue;
    TORCH_CHECK(!parameter.is_out(), "sdpa_rocm: ", parameter.name(),
                " must be a plain tensor, got a lazily negated or conjugated view");
    value = value.toTensor().resolve_neg().resolve_conj();
  }
  op.callBoxed(stack);
}

void register_resolving(torch::Library& library, std::initializer_list<const char*> operators) {
  for (const char* name : operators)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<resolve_inputs>());
}

void register_forward(torch::Library& library) {
  register_resolving(library,
                     {"attention", "attention.out", "varlen_attention", "paged_attention"});
}

void register_training(torch::Library& library) {
  register_resolving(library, {"attention_forward", "varlen_attention_forward",
                               "attention_backward", "varlen_attention_backward"});
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_rocm, Negative, library) { register_forward(library); }
TORCH_LIBRARY_IMPL(sdpa_rocm, Conjugate, library) { register_forward(library); }
TORCH_LIBRARY_IMPL(_sdpa_rocm, Negative, library) { register_training(library); }
TORCH_LIBRARY_IMPL(_sdpa_rocm, Conjugate, library) { register_training(library); }

}  // namespace sdpa_rocm
