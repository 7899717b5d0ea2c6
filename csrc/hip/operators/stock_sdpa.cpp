// Takes the place of PyTorch's decomposition of scaled_dot_product_attention. Every caller comes
// through that: Python however it imported the function, C++, TorchScript and the compilers.
#include <ATen/Context.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>

#include <map>

#include "like_stock.h"
#include "overrides.h"
#include "problem/tensor_checks.h"
#include "registration.h"
#include "report.h"
#include "routing.h"

namespace sdpa_rocm {
namespace {

constexpr size_t kRememberedRoutes = 256;

// Why a call stays with PyTorch, or else the kernel whose place ours takes.
using Route = std::variant<Refusal, StockKernel>;

StockKernel stock_kernel(const Sdpa& call) {
  // Straight to the device's kernel, as PyTorch itself asks about traced tensors. An emulated chip
  // has a fused kernel for dropout, though the CPU has none.
  const bool is_cpu = call.query.is_cpu();
  const int64_t choice = at::_ops::_fused_sdp_choice::redispatch(
      c10::DispatchKeySet(is_cpu ? Key::CPU : Key::CUDA), call.query, call.key, call.value,
      call.attn_mask(), is_cpu ? 0 : call.dropout_p, call.is_causal, call.scale, call.enable_gqa);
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

// `why_stock` judges a call with dropout as training, and needs PyTorch's choice for that.
StockKernel stock_kernel_in_training(Sdpa call) {
  const c10::AutoGradMode as_in_training(true);
  if (call.mask.defined()) call.mask = call.mask.detach();
  for (at::Tensor* input : {&call.query, &call.key, &call.value})
    *input = input->detach().set_requires_grad(true);
  return stock_kernel(call);
}

Route find_route(const Sdpa& call) {
  if (call.mask.defined() && call.is_causal)
    return "PyTorch's kernels disagree on a mask with is_causal";
  for (const at::Tensor& input : {call.query, call.key, call.value}) {
    if (!std::ranges::all_of(input.sym_sizes(), &c10::SymInt::has_hint))
      return "a size depends on data";
    if (input.sym_numel() == 0) return "a tensor is empty";
  }
  try {
    SdpaCall ours = call.ours();
    const StockKernel stock = stock_kernel(call);
    const StockKernel rival = call.dropout_p > 0 ? stock_kernel_in_training(call) : stock;
    if (call.dropout_p > 0 && rival == StockKernel::Math)
      return "PyTorch's math kernel has a second derivative with dropout, and ours has none";
    const auto reason = why_stock(ours.call(), rival);
    return reason ? Route(*reason) : stock;
  } catch (const c10::Error& error) {  // If PyTorch refuses it too, its own error follows.
    return error.msg();
  }
}

// All that the route of a call on real tensors depends on.
std::vector<int64_t> signature_of(const Sdpa& call) {
  at::Context& context = at::globalContext();
  const auto forced = forced_backend();
  std::vector<int64_t> signature{std::bit_cast<int64_t>(call.dropout_p),
                                 std::bit_cast<int64_t>(call.scale.value_or(1)),
                                 call.is_causal,
                                 call.enable_gqa,
                                 reinterpret_cast<int64_t>(current_stand_in().gpu),
                                 forced ? static_cast<int64_t>(*forced) : -1,
                                 context.deterministicAlgorithms(),
                                 context.userEnabledFlashSDP(),
                                 context.userEnabledMemEfficientSDP(),
                                 context.userEnabledCuDNNSDP(),
                                 context.userEnabledMathSDP()};
  signature.reserve(80);
  for (const auto kernel : context.sDPPriorityOrder())
    signature.push_back(static_cast<int64_t>(kernel));
  for (const at::Tensor* input : {&call.query, &call.key, &call.value, &call.mask}) {
    if (!input->defined()) continue;
    signature.insert(signature.end(), {static_cast<int64_t>(input->scalar_type()),
                                       input->get_device(), wants_gradient(*input), input->dim()});
    signature.insert(signature.end(), input->sizes().begin(), input->sizes().end());
    signature.insert(signature.end(), input->strides().begin(), input->strides().end());
  }
  return signature;
}

// Finding it on each call slows a model that is bound by the host. Only `record` needs full
// reasons.
Route route_of(const Sdpa& call) {
  if (const char* unfit = why_unfit({call.query, call.key, call.value, call.mask})) return unfit;
  if (is_recording() ||
      std::ranges::any_of(std::array{call.query, call.key, call.value, call.mask}, is_traced))
    return find_route(call);
  thread_local std::map<std::vector<int64_t>, Route> routes;
  auto signature = signature_of(call);
  if (const auto known = routes.find(signature); known != routes.end()) return known->second;
  if (routes.size() == kRememberedRoutes) routes.clear();
  return routes.emplace(std::move(signature), find_route(call)).first->second;
}

at::Tensor scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                        const at::Tensor& value,
                                        const std::optional<at::Tensor>& attn_mask,
                                        double dropout_p, bool is_causal,
                                        std::optional<double> scale, bool enable_gqa) {
  if ((!is_traced(query) || may_trace(false)) && is_routing()) {
    const auto adopted = adopt(overrides_in_force());
    const Sdpa call{query,     key,       value, attn_mask.value_or(at::Tensor()),
                    dropout_p, is_causal, scale, enable_gqa};
    const Route route = route_of(call);
    if (const auto* stock = std::get_if<StockKernel>(&route)) return run_like_stock(call, *stock);
    leave_to_stock(query, key, call.mask.defined(), std::get<Refusal>(route));
  }
  return at::native::scaled_dot_product_attention(query, key, value, attn_mask, dropout_p,
                                                  is_causal, scale, enable_gqa);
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
