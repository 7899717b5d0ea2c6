#include "call.h"

#include "memory_checks.h"
#include "tensor_checks.h"

namespace sdpa_rocm {

Call::Call(const c10::FunctionSchema& schema, std::vector<c10::IValue>& stack)
    : parameters(schema.arguments()), arguments(std::span(stack).last(parameters.size())) {
  const std::string_view name =
      std::string_view(schema.name()).substr(schema.name().rfind(':') + 1);
  op_ = std::ranges::find_if(kOperators, [&](auto* op) { return name.starts_with(op->name); }) -
        kOperators.begin();
  own_ =
      &arguments[std::ranges::find(parameters, "query", &c10::Argument::name) - parameters.begin()];
}

const c10::IValue& Call::operator[](Name name) const {
  static const c10::IValue none;
  return name.places[op_] < 0 ? none : own_[name.places[op_]];
}

const at::Tensor& Call::as_tensor(const c10::IValue& value) {
  static const at::Tensor undefined;
  return value.isTensor() ? value.toTensor() : undefined;
}

void Call::check_memory() const {
  for (size_t index = 0; index < arguments.size(); ++index) {
    const at::Tensor& tensor = as_tensor(arguments[index]);
    if (tensor.defined() || parameters[index].type()->kind() == c10::TypeKind::TensorType) {
      sdpa_rocm::check_memory(parameters[index].name().c_str(), tensor);
    }
  }
}

void Call::check_no_gradients(std::string_view name) const {
  for (size_t index = 0; index < arguments.size(); ++index) {
    const at::Tensor& tensor = as_tensor(arguments[index]);
    TORCH_CHECK(!wants_gradient(tensor) && !has_tangent(tensor), "sdpa_rocm: ", name,
                " is not differentiable, but ", parameters[index].name(),
                " wants a gradient; call it under torch.no_grad()");
  }
}

}  // namespace sdpa_rocm
