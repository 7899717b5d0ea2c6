// Takes the place of the operator behind the inference fast path of nn.MultiheadAttention and
// nn.TransformerEncoder, which has attention code of its own.
#include <ATen/ops/_nested_view_from_buffer.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>

#include <map>

#include "like_stock.h"
#include "overrides.h"
#include "registration.h"
#include "routing.h"
#include "stored_part.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kPaddingMask = 1;  // a `mask_type`

struct Arguments {
  explicit Arguments(at::ArrayRef<c10::IValue> given)
      : input(given[0].toTensor()),
        is_self_attention(input.is_same(given[1].toTensor()) && input.is_same(given[2].toTensor())),
        width(given[3].toInt()),
        heads(given[4].toInt()),
        in_weight(given[5].toTensor()),
        in_bias(given[6].toTensor()),
        out_weight(given[7].toTensor()),
        out_bias(given[8].toTensor()),
        mask(Call::as_tensor(given[9])),
        needs_weights(given[10].toBool()),
        masks_padding(given[12].toOptional<int64_t>() == kPaddingMask) {}

  // From [..., H * D] to [..., H, D].
  at::Tensor by_head(const at::Tensor& tokens) const { return tokens.unflatten(-1, {heads, -1}); }
  std::vector<at::Tensor> projected(const at::Tensor& tokens) const {
    return at::linear(tokens, in_weight, in_bias).unflatten(-1, {3, heads, -1}).unbind(-3);
  }

  at::Tensor input;
  bool is_self_attention;
  int64_t width, heads;
  at::Tensor in_weight, in_bias, out_weight, out_bias, mask;
  bool needs_weights, masks_padding;
};

using Attended = std::variant<at::Tensor, Refusal>;

Attended attend_dense(const Arguments& given) {
  std::optional<at::Tensor> kept;
  if (given.mask.defined()) {  // Here any value but 0 hides a key, in a floating mask too.
    kept = stored_part(given.masks_padding ? given.mask.unsqueeze(1).unsqueeze(1) : given.mask)
               .logical_not();
  }
  // The input has the projections' shape and dtype.
  const at::Tensor like = given.by_head(given.input).transpose(1, 2);
  const StockKernel stock = kept ? StockKernel::Math : StockKernel::Flash;
  if (auto reason = why_stock(SdpaCall(like, like, like, kept).call(), stock)) return *reason;
  const auto inputs = given.projected(given.input);
  const at::Tensor output = SdpaCall(inputs[0].transpose(1, 2), inputs[1].transpose(1, 2),
                                     inputs[2].transpose(1, 2), kept)
                                .run();
  return at::linear(output.transpose(1, 2).flatten(2), given.out_weight, given.out_bias);
}

// nn.TransformerEncoder drops the padding, and hands its layers the sequences end to end.
Attended attend_nested(const Arguments& given) {
  static const auto varlen =
      c10::Dispatcher::singleton().findSchemaOrThrow("sdpa_rocm::varlen_attention", "");
  const at::Tensor& nested = given.input;
  if (given.mask.defined() || !nested.is_contiguous())
    return "a nested tensor has gaps or comes with a mask";
  const at::Tensor sizes = nested._nested_tensor_size(), lengths = sizes.select(1, 0);
  const at::Tensor tokens = nested.values().view({-1, given.width});
  const at::Tensor offsets = at::constant_pad_nd(lengths.cumsum(0, at::kInt), {1, 0});
  const int64_t longest = lengths.max().item<int64_t>();

  torch::jit::Stack stack(varlen.schema().arguments().size());
  Call call(varlen.schema(), stack);
  const auto set_inputs = [&](const std::vector<at::Tensor>& inputs) {
    call.set("query", inputs[0]);
    call.set("key", inputs[1]);
    call.set("value", inputs[2]);
  };
  set_inputs(std::vector(3, given.by_head(tokens)));
  call.set("cu_seqlens_q", offsets);
  call.set("cu_seqlens_k", offsets);
  call.set("max_seqlen_q", longest);
  call.set("max_seqlen_k", longest);
  call.set("is_causal", false);
  call.set("dropout_p", 0.0);
  if (auto reason = why_stock(call, StockKernel::Flash)) return *reason;
  set_inputs(given.projected(tokens));
  varlen.callBoxed(stack);
  const at::Tensor output =
      at::linear(stack[0].toTensor().flatten(1), given.out_weight, given.out_bias);
  return at::_nested_view_from_buffer(output.view(-1), sizes, nested._nested_tensor_strides(),
                                      nested._nested_tensor_storage_offsets());
}

Attended attend(const Arguments& given) {
  if (const char* unfit = why_unfit({given.in_weight, given.mask})) return unfit;
  if (given.needs_weights) return "need_weights=True asks for the attention weights";
  if (!given.is_self_attention || given.input.dim() != 3) return "it is not batched self-attention";
  return given.input.is_nested() ? attend_nested(given) : attend_dense(given);
}

// Never destroyed: other threads may still call while the process exits.
auto& stock_kernels() {
  static auto& kernels = *new std::map<Key, c10::SafeKernelFunction>;
  return kernels;
}

void multi_head_attention(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  if (is_routing()) {
    const Arguments given(torch::jit::last(*stack, count));
    const at::Tensor& input = given.input;
    // PyTorch's kernel then calls scaled_dot_product_attention, which has its own say.
    const bool calls_sdpa = input.is_cuda() && !given.mask.defined() && !given.needs_weights;
    if (!calls_sdpa || input.is_nested()) {
      const Attended attended = attend(given);
      if (const auto* output = std::get_if<at::Tensor>(&attended)) {
        torch::jit::drop(*stack, count);
        return torch::jit::push(*stack, *output, at::Tensor());
      }
      const at::Tensor like = input.is_nested() ? input : given.by_head(input).transpose(-2, -3);
      if (!calls_sdpa)
        leave_to_stock(like, like, given.mask.defined(), std::get<Refusal>(attended));
    }
  }
  stock_kernels().at(keys.highestPriorityTypeId()).callBoxed(op, keys, stack);
}

}  // namespace

void override_multi_head_attention() {
  const auto quiet = without_warnings();
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_native_multi_head_attention", "");
  for (const Key key : {Key::CPU, Key::CUDA, Key::NestedTensorCPU, Key::NestedTensorCUDA}) {
    if (!op.hasKernelForDispatchKey(key)) continue;  // A CPU build has none for CUDA.
    stock_kernels().emplace(key, op.getComputedKernelForDispatchKey(key));
    implement<multi_head_attention>(library, {"_native_multi_head_attention"}, {key});
  }
}

}  // namespace sdpa_rocm
