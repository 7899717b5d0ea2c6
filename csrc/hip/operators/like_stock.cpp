#include "like_stock.h"

#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "problem/tensor_checks.h"
#include "routing.h"
#include "stored_part.h"

namespace sdpa_rocm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Mask = std::optional<at::Tensor>;

// PyTorch's math kernel has a second derivative, and an output that may be changed in place. This
// gives ours both: a backward pass that builds a graph takes the math kernel's gradients.
struct LikeMath : torch::autograd::Function<LikeMath> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& output,
                            const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const Mask& mask, bool is_causal, std::optional<double> scale,
                            bool enable_gqa) {
    context->save_for_backward({query, key, value, mask.value_or(at::Tensor())});
    context->saved_data["is_causal"] = is_causal;
    context->saved_data["scale"] = scale;
    context->saved_data["enable_gqa"] = enable_gqa;
    return output.clone(at::MemoryFormat::Contiguous);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    variable_list gradients(8);  // one per parameter of forward()
    variable_list inputs = context->get_saved_variables(), wanted;
    if (!c10::GradMode::is_enabled()) {
      gradients[0] = grads[0];
      for (size_t input = 0; input < inputs.size(); ++input) {  // Compiled autograd adds no None.
        if (inputs[input].defined() && inputs[input].requires_grad())
          gradients[input + 1] = inputs[input].new_zeros({}).expand_as(inputs[input]);
      }
      return gradients;
    }
    for (at::Tensor& input : inputs) {  // Aliases, since one tensor may be given twice.
      if (wants_gradient(input)) wanted.push_back(input = input.alias());
    }
    auto& saved = context->saved_data;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor output = at::native::scaled_dot_product_attention(
        inputs[0], inputs[1], inputs[2], inputs[3].defined() ? Mask(inputs[3]) : std::nullopt, 0,
        saved["is_causal"].toBool(), saved["scale"].toOptional<double>(),
        saved["enable_gqa"].toBool());
    const variable_list found = torch::autograd::grad({output}, wanted, grads, true, true);
    for (size_t input = 0, next = 0; input < inputs.size(); ++input) {
      if (wants_gradient(inputs[input])) gradients[input + 1] = found[next++];
    }
    return gradients;
  }
};

// Programs take views of the result, so it is laid out as PyTorch's kernel would have done.
at::Tensor laid_out(const at::Tensor& output, const at::Tensor& query, StockKernel stock) {
  if (stock == StockKernel::Math) return output.contiguous();
  std::array<int64_t, 4> order{0, 2, 1, 3}, inverse;
  if (stock != StockKernel::Efficient) {  // The others follow the query.
    order = {0, 1, 2, 3};
    if (std::ranges::none_of(query.sym_strides(),
                             [](const c10::SymInt& step) { return step == 0; })) {
      std::stable_sort(order.begin(), order.end() - 1, [&](int64_t first, int64_t second) {
        return query.sym_stride(first) > query.sym_stride(second);
      });
    }
  }
  c10::SymInt stride = 1;
  bool is_so = true;
  for (int64_t place = 3; place >= 0; --place) {
    const int64_t dim = order[place];
    is_so = is_so && (output.sym_size(dim) == 1 || output.sym_stride(dim) == stride);
    stride *= output.sym_size(dim);
    inverse[dim] = place;
  }
  return is_so ? output : output.permute(order).contiguous().permute(inverse);
}

at::Tensor copy_of(const at::Tensor& tensor) {
  return tensor.requires_grad() ? tensor.clone() : stored_part(tensor).clone().expand_as(tensor);
}

// nn.MultiheadAttention stores its tensors as [S, B, H, D]. Taken as one sequence with B * H heads,
// they get an output and gradients in that order too, which saves copying each.
std::optional<Sdpa> as_one_sequence(const Sdpa& call) {
  const auto is_sequence_first = [&](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.sizes().slice(0, 2) == call.query.sizes().slice(0, 2) &&
           tensor.size(0) > 1 && tensor.stride(0) == tensor.size(1) * tensor.stride(1) &&
           tensor.stride(0) < tensor.stride(2);
  };
  if (!std::ranges::all_of(std::array{call.query, call.key, call.value}, is_sequence_first))
    return std::nullopt;
  const auto folded = [](const at::Tensor& tensor) { return tensor.flatten(0, 1).unsqueeze(0); };
  Sdpa result = call;
  if (const at::Tensor& mask = call.mask; mask.defined() && mask.dim() > 2) {
    const at::Tensor each = mask.expand({call.query.size(0), call.query.size(1), -1, -1});
    // Only a single row is small enough to copy.
    if (each.size(2) > 1 && each.stride(0) != each.size(1) * each.stride(1)) return std::nullopt;
    result.mask = folded(each);
  }
  for (at::Tensor* tensor : {&result.query, &result.key, &result.value}) *tensor = folded(*tensor);
  return result;
}

at::Tensor run_eagerly(const Sdpa& call) {
  const auto one = as_one_sequence(call);
  if (!one) return call.ours().run();
  return one->ours().run().squeeze(0).unflatten(0, call.query.sizes().slice(0, 2));
}

}  // namespace

at::Tensor run_like_stock(Sdpa call, StockKernel stock) {
  const std::array inputs{&call.query, &call.key, &call.value, &call.mask};
  const bool is_training =
      std::ranges::any_of(inputs, [](const at::Tensor* input) { return wants_gradient(*input); });
  const bool is_math = stock == StockKernel::Math, is_symbolic = is_traced(call.query);
  // Where PyTorch saves a tensor made from an input, the program may go on to change that input.
  for (at::Tensor* input : inputs) {
    if (is_training && !is_symbolic && input->defined() &&
        (is_math || input->scalar_type() == at::kBool))
      *input = copy_of(*input);
  }
  const at::Tensor output = is_symbolic ? call.ours().run() : run_eagerly(call);
  if (!is_math || !is_training) return laid_out(output, call.query, stock);
  if (is_symbolic || call.dropout_p > 0) return output.clone(at::MemoryFormat::Contiguous);
  return LikeMath::apply(output, call.query, call.key, call.value, call.attn_mask(), call.is_causal,
                         call.scale, call.enable_gqa);
}

}  // namespace sdpa_rocm
