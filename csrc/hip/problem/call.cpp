#include "call.h"

#include "memory_checks.h"
#include "tensor_checks.h"

namespace sdpa_rocm {

Call::Call(const c10::FunctionSchema& schema, std::vector<c10::IValue>& stack)
    : parameters(schema.arguments()), arguments(std::span(stack).last(parameters.size())) {
  const std::string_view name = std::string_view(schema.name()).substr(schema.name().find(':') + 2);
  while (!name.starts_with(kOperators[op_]->name)) ++op_;
  own_ = arguments.data();
  for (auto parameter = parameters.begin(); parameter->name() != std::string_view("query");
       ++parameter)
    ++own_;
}

void check_memory(Parameters parameters, std::span<const c10::IValue> arguments) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    const at::Tensor& tensor = Call::as_tensor(arguments[index]);
    if (tensor.defined() || parameters[index].type()->kind() == c10::TypeKind::TensorType) {
      check_memory(parameters[index].name().c_str(), tensor);
    }
  }
}

void check_no_gradients(std::string_view name, Parameters parameters,
                        std::span<const c10::IValue> arguments) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    const at::Tensor& tensor = Call::as_tensor(arguments[index]);
    TORCH_CHECK(!wants_gradient(tensor) && !has_tangent(tensor), "sdpa_rocm: ", name,
                " is not differentiable, but ", parameters[index].name(),
                " wants a gradient; call it under torch.no_grad()");
  }
}

}  // namespace sdpa_rocm
