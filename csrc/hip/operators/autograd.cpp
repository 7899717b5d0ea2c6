// The forward pass may be part of a graph; asking for its derivative raises.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

namespace sdpa_rocm {
namespace {

void refuse_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  const auto arguments = torch::jit::last(*stack, parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!arguments[index].isTensor()) continue;
    const at::Tensor& tensor = arguments[index].toTensor();
    const bool wants_gradient = (c10::GradMode::is_enabled() && tensor.requires_grad()) ||
                                (tensor.defined() && tensor._fw_grad(/*level=*/0).defined());
    TORCH_CHECK(!wants_gradient, "sdpa_rocm: attention.out is not differentiable, but ",
                parameters[index].name(), " wants a gradient; call it under torch.no_grad()");
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_rocm, Autograd, library) {
  library.impl("attention", torch::autograd::autogradNotImplementedFallback());
  library.impl("attention.out", torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
}

}  // namespace sdpa_rocm
