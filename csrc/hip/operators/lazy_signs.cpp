// Views that negate or conjugate lazily. PyTorch's own handling copies them before their memory is
// checked, and corrupts the stack when an operator that writes returns nothing.
#include "registration.h"

namespace sdpa_rocm {
namespace {

void resolve_inputs(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Parameters parameters = op.schema().arguments();
  const auto arguments = std::span(*stack).last(parameters.size());
  check_memory(parameters, arguments);
  auto argument = arguments.begin();
  for (const c10::Argument& parameter : parameters) {
    c10::IValue& value = *argument++;
    if (!value.isTensor() || !(value.toTensor().is_neg() || value.toTensor().is_conj())) continue;
    TORCH_CHECK(!parameter.alias_info(), "sdpa_rocm: ", parameter.name(),
                " must be a plain tensor, got a lazily negated or conjugated view");
    value = value.toTensor().resolve_neg().resolve_conj();
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_rocm, library) {
  implement<resolve_inputs>(library, kPublicOperators, {Key::Negative, Key::Conjugate});
  implement<resolve_inputs>(library, {"write_cache"}, {Key::Negative, Key::Conjugate});
}
TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) {
  implement<resolve_inputs>(library, kTrainingOperators, {Key::Negative, Key::Conjugate});
  implement<resolve_inputs>(library, kBackwardOperators, {Key::Negative, Key::Conjugate});
}

}  // namespace sdpa_rocm
