// Takes the place of PyTorch's decomposition of scaled_dot_product_attention. Every caller comes
// through that: Python however it imported the function, C++, TorchScript and the compilers.
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "composite.h"
#include "overrides.h"
#include "problem/tensor_checks.h"
#include "registration.h"
#include "routing.h"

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
    if (!c10::GradMode::is_enabled()) {
      gradients[0] = grads[0];
      return gradients;
    }
    variable_list inputs = context->get_saved_variables(), wanted;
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

StockKernel stock_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const Mask& mask, double dropout_p, bool is_causal,
                         std::optional<double> scale, bool enable_gqa) {
  // Straight to the device's kernel, as PyTorch itself asks about traced tensors. An emulated chip
  // has a fused kernel for dropout, though the CPU has none.
  const int64_t choice = at::_ops::_fused_sdp_choice::redispatch(
      c10::DispatchKeySet(query.is_cpu() ? Key::CPU : Key::CUDA), query, key, value, mask,
      query.is_cpu() ? 0 : dropout_p, is_causal, scale, enable_gqa);
  switch (static_cast<at::SDPBackend>(choice)) {
    case at::SDPBackend::flash_attention:
      return StockKernel::Flash;
    case at::SDPBackend::efficient_attention:
      return StockKernel::Efficient;
    case at::SDPBackend::cudnn_attention:
      return StockKernel::Cudnn;
    default:
      return StockKernel::Math;
  }
}

at::Tensor scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                        const at::Tensor& value, const Mask& attn_mask,
                                        double dropout_p, bool is_causal,
                                        std::optional<double> scale, bool enable_gqa) {
  const auto run_stock = [&] {
    return at::native::scaled_dot_product_attention(query, key, value, attn_mask, dropout_p,
                                                    is_causal, scale, enable_gqa);
  };
  const bool is_symbolic = is_traced(query);
  if ((is_symbolic && !may_trace(false)) || !is_routing()) return run_stock();

  const auto adopted = adopt(overrides_in_force());
  const at::Tensor mask = attn_mask.value_or(at::Tensor());
  const bool is_training = std::ranges::any_of(std::array{query, key, value, mask}, wants_gradient);
  std::optional<SdpaCall> ours;
  StockKernel stock = StockKernel::Math;
  const auto why_not_ours = [&]() -> std::optional<Refusal> {
    if (const char* unfit = why_unfit({query, key, value, mask})) return unfit;
    if (mask.defined() && is_causal) return "PyTorch's kernels disagree on a mask with is_causal";
    if (query.sym_numel() == 0 || value.sym_numel() == 0) return "a tensor is empty";
    ours.emplace(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa);
    stock = stock_kernel(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa);
    if (stock == StockKernel::Math && is_training && dropout_p > 0 && !is_symbolic)
      return "PyTorch's math kernel has a second derivative with dropout, and ours has none";
    return why_stock(ours->call(), stock);
  };
  std::optional<Refusal> reason;
  try {
    reason = why_not_ours();
  } catch (const c10::Error& error) {  // If PyTorch refuses it too, its own error follows.
    reason = error.msg();
  }
  if (reason) {
    ours.reset();
    leave_to_stock(query, key, mask.defined(), *reason);
    return run_stock();
  }
  const at::Tensor output = std::move(*ours).run();
  if (stock == StockKernel::Math && is_training && !is_symbolic)
    return LikeMath::apply(output, query, key, value, attn_mask, is_causal, scale, enable_gqa);
  return laid_out(output, query, stock);
}

}  // namespace

void override_sdpa() {
  const auto quiet = without_warnings();
  // Never destroyed: other threads may still call while the process exits.
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten",
                                             Key::CompositeImplicitAutograd, __FILE__, __LINE__);
  library.impl("scaled_dot_product_attention", TORCH_FN(scaled_dot_product_attention));
}

}  // namespace sdpa_rocm
