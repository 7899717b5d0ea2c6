// Views that negate or conjugate lazily, given to `attention.out`. PyTorch's own handling of them
// corrupts the stack when an operator that writes returns nothing.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace sdpa_rocm {
namespace {

void resolve_inputs(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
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

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_rocm, Negative, library) {
  library.impl("attention.out", torch::CppFunction::makeFromBoxedFunction<resolve_inputs>());
}
TORCH_LIBRARY_IMPL(sdpa_rocm, Conjugate, library) {
  library.impl("attention.out", torch::CppFunction::makeFromBoxedFunction<resolve_inputs>());
}

}  // namespace sdpa_rocm
