#include "boxed_checks.h"

#include <torch/library.h>

#include "problem/memory_checks.h"

namespace sdpa_rocm {
namespace {

void check_and_redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet kLater(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  check_memory_of_arguments(op, *stack);
  op.redispatchBoxed(keys & kLater, stack);
}

void check_one(std::string_view name, const at::Tensor& tensor) {
  check_memory(std::string(name).c_str(), tensor);
}

}  // namespace

void check_memory_of_arguments(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const auto& parameters = op.schema().arguments();
  auto argument = stack.end() - static_cast<ptrdiff_t>(parameters.size());
  for (const c10::Argument& parameter : parameters) {
    const c10::IValue& value = *argument++;
    const char* name = parameter.name().c_str();
    if (parameter.type()->kind() == c10::TypeKind::TensorType) {
      check_memory(name, value.isTensor() ? value.toTensor() : at::Tensor());
    } else if (value.isTensor()) {
      check_memory_if_given(name, value.toTensor());
    }
  }
}

// For the kernels that are written in Python. It takes the tensor as it is, under any transform.
TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) {
  library.def("check_memory(str name, Tensor tensor) -> ()", TORCH_FN(check_one));
  library.impl("check_memory", c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
               TORCH_FN(check_one));
}

// Its kernel first takes views of the packed results and their gradients.
TORCH_LIBRARY_IMPL(_sdpa_rocm, BackendSelect, library) {
  library.impl("varlen_attention_backward",
               torch::CppFunction::makeFromBoxedFunction<check_and_redispatch>());
}

}  // namespace sdpa_rocm
