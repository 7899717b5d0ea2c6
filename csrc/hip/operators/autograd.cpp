// The autograd kernels. One serves both differentiable operators, whose backward operators take
// the gradients, the results and what is wanted, and then the forward's own arguments and the
// residual.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "boxed_checks.h"
#include "choices.h"
#include "signatures.h"
#include "training.h"

namespace sdpa_rocm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

void redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Compiled autograd can carry only plain values, so they are saved as numbers.
void save_choices(AutogradContext* context) {
  const auto [stand_in, forced] = choices_in_force();
  context->saved_data["gpu"] = reinterpret_cast<int64_t>(stand_in.gpu);
  context->saved_data["stream"] = static_cast<int64_t>(stand_in.stream);
  if (forced) context->saved_data["backend"] = backend_name(*forced);
}

Choices saved_choices(AutogradContext* context) {
  auto& saved = context->saved_data;
  Choices choices{{reinterpret_cast<const Gpu*>(saved["gpu"].toInt()),
                   static_cast<uintptr_t>(saved["stream"].toInt())}};
  if (saved.count("backend"))
    choices.backend = parse_backend(saved["backend"].toStringRef(), "backend");
  return choices;
}

// Such as "_sdpa_rocm::attention_backward", from `attention` or from `attention_forward`.
std::string private_name(const c10::OperatorHandle& op, const char* suffix) {
  const std::string& name = op.schema().name();
  return (name.starts_with('_') ? name.substr(0, name.rfind('_')) : '_' + name) + suffix;
}

bool returns_residual(const c10::OperatorHandle& op) { return op.schema().returns().size() > 2; }

c10::OperatorHandle find_operator(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

struct Attention : torch::autograd::Function<Attention> {
  static variable_list forward(AutogradContext* context, const at::Tensor&, const at::Tensor&,
                               const at::Tensor&, const OptionalTensor&,
                               const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               Stack* stack) {
    save_choices(context);
    context->saved_data["operator"] = private_name(op, "_backward");
    const auto& parameters = op.schema().arguments();
    variable_list tensors;  // one for each parameter, undefined if that is no tensor
    for (const c10::IValue& argument : torch::jit::last(*stack, parameters.size())) {
      if (!argument.isTensor() && !argument.isNone())
        context->saved_data[std::to_string(tensors.size())] = argument;
      tensors.push_back(argument.isTensor() ? argument.toTensor() : at::Tensor());
    }

    redispatch(op, keys, stack);
    const at::Tensor residual =
        returns_residual(op) ? torch::jit::pop(*stack).toTensor() : at::Tensor();
    const at::Tensor logsumexp = torch::jit::pop(*stack).toTensor();
    const at::Tensor output = torch::jit::pop(*stack).toTensor();
    tensors.insert(tensors.end(), {residual, output, logsumexp});
    context->save_for_backward(std::move(tensors));
    context->set_materialize_grads(false);
    if (!residual.defined()) return {output, logsumexp};
    return {output, logsumexp, residual};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list tensors = context->get_saved_variables();
    const auto optional = [](const at::Tensor& tensor) {
      return tensor.defined() ? tensor : c10::IValue();
    };
    Stack arguments;
    for (size_t index = 0; index < tensors.size() - 2; ++index) {
      const auto saved = context->saved_data.find(std::to_string(index));
      arguments.push_back(saved != context->saved_data.end() ? saved->second
                                                             : optional(tensors[index]));
    }
    c10::List<bool> wanted;
    for (size_t input = 0; input < 4; ++input) {
      wanted.push_back((input < 3 || arguments[kBiasIndex].isTensor()) &&
                       context->needs_input_grad(input));
    }
    Stack stack{optional(grads[0]), optional(grads[1]), tensors.end()[-2], tensors.back(), wanted};
    stack.insert(stack.end(), arguments.begin(), arguments.end());

    const auto adopted = adopt(saved_choices(context));
    find_operator(context->saved_data["operator"].toStringRef()).callBoxed(stack);
    variable_list gradients(7);  // one per parameter of forward()
    for (size_t input = 0; input < 4; ++input) {
      if (wanted[input]) gradients[input] = stack[input].toTensor();
    }
    return gradients;
  }
};

bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}
bool wants_gradient(const at::Tensor& tensor) {
  return c10::GradMode::is_enabled() && tensor.requires_grad();
}

void record_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  bool is_wanted = false;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor()) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(argument.toTensor()),
                                "sdpa_rocm: forward AD is not supported; use backward");
    is_wanted |= wants_gradient(argument.toTensor());
  }
  if (!is_wanted) return redispatch(op, keys, stack);
  check_memory_of_arguments(op, *stack);  // Autograd would trip over a None first.

  // Copies, since the call takes the arguments off the stack.
  const at::Tensor query = arguments[0].toTensor(), key = arguments[1].toTensor(),
                   value = arguments[2].toTensor();
  const OptionalTensor bias = arguments[kBiasIndex].isTensor()
                                  ? OptionalTensor(arguments[kBiasIndex].toTensor())
                                  : std::nullopt;
  const c10::OperatorHandle called = !returns_residual(op) && wants_residual(arguments)
                                         ? find_operator(private_name(op, "_forward"))
                                         : op;
  variable_list results = Attention::apply(query, key, value, bias, called, keys, stack);
  results.resize(op.schema().returns().size());
  for (at::Tensor& result : results) stack->emplace_back(std::move(result));
}

void refuse_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto& parameters = op.schema().arguments();
  const auto arguments = torch::jit::last(*stack, parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!arguments[index].isTensor()) continue;
    const at::Tensor& tensor = arguments[index].toTensor();
    TORCH_CHECK(!wants_gradient(tensor) && !has_tangent(tensor),
                "sdpa_rocm: ", c10::toString(op.operator_name()).substr(std::size("sdpa_rocm:")),
                " is not differentiable, but ", parameters[index].name(),
                " wants a gradient; call it under torch.no_grad()");
  }
  redispatch(op, keys, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_rocm, Autograd, library) {
  library.impl("attention", torch::CppFunction::makeFromBoxedFunction<record_gradients>());
  library.impl("varlen_attention", torch::CppFunction::makeFromBoxedFunction<record_gradients>());
  library.impl("attention.out", torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
  library.impl("paged_attention", torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
}

// Double backward raises when it is attempted, and not when a graph is merely kept for it.
TORCH_LIBRARY_IMPL(_sdpa_rocm, Autograd, library) {
  library.impl("attention_forward", torch::CppFunction::makeFromBoxedFunction<record_gradients>());
  library.impl("varlen_attention_forward",
               torch::CppFunction::makeFromBoxedFunction<record_gradients>());
  library.impl("attention_backward", torch::autograd::autogradNotImplementedFallback());
  library.impl("varlen_attention_backward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace sdpa_rocm
