// The autograd kernels. One serves both differentiable operators, whose backward operators take
// the gradients, the results and what is wanted, and then the forward's own arguments and the
// residual.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include "overrides.h"
#include "problem/tensor_checks.h"
#include "registration.h"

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
void save_overrides(AutogradContext* context) {
  const auto [stand_in, forced] = overrides_in_force();
  context->saved_data["gpu"] = reinterpret_cast<int64_t>(stand_in.gpu);
  context->saved_data["stream"] = static_cast<int64_t>(stand_in.stream);
  if (forced) context->saved_data["backend"] = name_of(*forced);
}

Overrides saved_overrides(AutogradContext* context) {
  auto& saved = context->saved_data;
  Overrides overrides{{reinterpret_cast<const Gpu*>(saved["gpu"].toInt()),
                       static_cast<uintptr_t>(saved["stream"].toInt())}};
  if (saved.count("backend"))
    overrides.backend = parse_backend(saved["backend"].toStringRef(), "backend");
  return overrides;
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
                               const at::Tensor&, const std::optional<at::Tensor>&,
                               const std::optional<at::Tensor>&, const c10::OperatorHandle& op,
                               c10::DispatchKeySet keys, Stack* stack) {
    save_overrides(context);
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
    variable_list gradients(8);  // one per parameter of forward()
    if (!grads[0].defined() && !grads[1].defined()) return gradients;
    const variable_list tensors = context->get_saved_variables();
    const auto optional = [](const at::Tensor& tensor) {
      return tensor.defined() ? tensor : c10::IValue();
    };
    c10::List<bool> wanted;
    Stack stack{optional(grads[0]), optional(grads[1]), tensors.end()[-2], tensors.back(), wanted};
    for (size_t index = 0; index < tensors.size() - 2; ++index) {
      const auto saved = context->saved_data.find(std::to_string(index));
      stack.push_back(saved != context->saved_data.end() ? saved->second
                                                         : optional(tensors[index]));
    }
    const c10::OperatorHandle op = find_operator(context->saved_data["operator"].toStringRef());
    const Call call(op.schema(), stack);
    size_t edge = 0;  // Autograd counts only the tensors that were given.
    for (const bool is_given :
         {true, true, true, call.tensor("bias").defined(), call.tensor("sinks").defined()}) {
      wanted.push_back(is_given && context->needs_input_grad(edge++));
    }

    const auto adopted = adopt(saved_overrides(context));
    op.callBoxed(stack);
    for (size_t input = 0; input < wanted.size(); ++input) {
      if (wanted[input]) gradients[input] = stack[input].toTensor();
    }
    return gradients;
  }
};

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
  const Call call(op.schema(), *stack);
  call.check_memory();  // Autograd would trip over a None first.
  TORCH_CHECK(
      !wants_gradient(call.tensor("alibi_slopes")),
      "sdpa_rocm: alibi_slopes has no gradient, but requires one. Detach it, or give a bias.");

  // Copies, since the call takes the arguments off the stack.
  const at::Tensor query = call.input(0), key = call.input(1), value = call.input(2);
  const auto given = [&](Name name) {
    return call.tensor(name).defined() ? call.get<at::Tensor>(name) : std::nullopt;
  };
  const auto bias = given("bias"), sinks = given("sinks");
  const c10::OperatorHandle called = !returns_residual(op) && wants_residual(call)
                                         ? find_operator(private_name(op, "_forward"))
                                         : op;
  variable_list results = Attention::apply(query, key, value, bias, sinks, called, keys, stack);
  results.resize(op.schema().returns().size());
  for (at::Tensor& result : results) stack->emplace_back(std::move(result));
}

void refuse_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Call call(op.schema(), *stack);
  call.check_no_gradients(call.op() == &kPaged ? kPaged.name : "attention.out");
  redispatch(op, keys, stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_rocm, library) {
  implement<record_gradients>(library, {"attention", "varlen_attention"}, {Key::Autograd});
  implement<refuse_gradients>(library, {"attention.out", "paged_attention", "paged_attention.out"},
                              {Key::Autograd});
}

TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) {
  implement<record_gradients>(library, kTrainingOperators, {Key::Autograd});
  // Double backward raises when it is attempted, and not when a graph is merely kept for it.
  for (const char* name : kBackwardOperators) {
    library.impl(name,
                 torch::dispatch(Key::Autograd, torch::autograd::autogradNotImplementedFallback()));
  }
}

}  // namespace sdpa_rocm
