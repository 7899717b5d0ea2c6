// Of the dimensions before the last two, the first becomes the batch and the rest the heads.
#include "composite.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <torch/library.h>

#include "problem/memory_checks.h"
#include "problem/python_class.h"
#include "problem/tensor_checks.h"

namespace sdpa_rocm {
namespace {

using Sizes = c10::SymDimVector;
using OptionalTensor = std::optional<at::Tensor>;
using Optional = const OptionalTensor&;

bool is_given(Optional tensor) { return tensor && tensor->defined(); }

c10::SymInt heads_of(const at::Tensor& tensor) {
  return tensor.dim() > 2 ? tensor.sym_size(-3) : 1;
}

Sizes leading_sizes(const at::Tensor& tensor) {
  return Sizes(tensor.sym_sizes().begin(), tensor.sym_sizes().end() - 2);
}

// The leading sizes of K or V, as if grouped heads had been repeated.
Sizes ungrouped_sizes(const char* name, const at::Tensor& tensor, const at::Tensor& query,
                      bool enable_gqa) {
  Sizes sizes = leading_sizes(tensor);
  const c10::SymInt heads = heads_of(tensor);
  const c10::SymInt query_heads = heads_of(query);
  if (heads == query_heads || heads == 1) return sizes;
  if (!enable_gqa) {
    TORCH_CHECK(query_heads == 1, "sdpa_rocm: ", name, " has ", heads, " heads and query has ",
                query_heads, "; grouped heads need enable_gqa=True");
    return sizes;
  }
  TORCH_CHECK(heads > 0 && query_heads % heads == 0,
              "sdpa_rocm: the heads of query must be a multiple of the heads of ", name, ", got ",
              query_heads, " and ", heads);
  sizes.back() = query_heads;
  return sizes;
}

// Broadcasts to the leading sizes, and folds those into batch and heads.
at::Tensor as_4d(const at::Tensor& tensor, const Sizes& leading) {
  Sizes sizes = leading;
  sizes.append({tensor.sym_size(-2), tensor.sym_size(-1)});
  at::Tensor result = tensor.sym_sizes().equals(sizes) ? tensor : tensor.expand_symint(sizes);
  if (result.dim() > 4) return result.flatten(1, -3);
  while (result.dim() < 4) result = result.unsqueeze(-3);
  return result;
}

at::Tensor with_heads(const at::Tensor& tensor, const c10::SymInt& heads) {
  if (heads_of(tensor) == heads || heads_of(tensor) == 1) return tensor;
  return tensor.repeat_interleave_symint(heads / heads_of(tensor), -3);
}

Sizes broadcast(Sizes sizes, const char* name, const Sizes& other) {
  if (other.size() > sizes.size()) sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  auto size = sizes.end() - other.size();
  for (const c10::SymInt& wanted : other) {
    TORCH_CHECK(*size == wanted || *size == 1 || wanted == 1, "sdpa_rocm: the leading sizes of ",
                name, " must broadcast with ", c10::SymIntArrayRef(sizes), ", got ",
                c10::SymIntArrayRef(other));
    if (*size == 1) *size = wanted;
    ++size;
  }
  return sizes;
}

at::Tensor checked_mask(const at::Tensor& mask) {
  check_memory("attn_mask", mask);
  return mask.clone();
}

// A CausalBias is traced like any dense 3-D CPU tensor, and a compiled view of it loses its class.
// So such a mask first goes through an operator, which meets the real one.
at::Tensor checked_when_run(const at::Tensor& mask) {
  static const auto check = c10::Dispatcher::singleton()
                                .findSchemaOrThrow("_sdpa_rocm::checked_mask", "")
                                .typed<decltype(checked_mask)>();
  const bool may_be_causal_bias = has_python_class(mask, "FunctionalTensor") && mask.dim() == 3 &&
                                  mask.is_cpu() && mask.is_floating_point() &&
                                  !mask.requires_grad() && mask.sym_stride(1) != 0;
  return may_be_causal_bias ? check.call(mask) : mask;
}

OptionalTensor mask_as_4d(Optional mask, const Sizes& leading, const at::Tensor& query,
                          const at::Tensor& key) {
  if (!is_given(mask)) return std::nullopt;
  TORCH_CHECK(mask->is_floating_point() || mask->scalar_type() == at::kBool,
              "sdpa_rocm: attn_mask must be bool or floating, got ",
              dtype_name(mask->scalar_type()));
  Sizes scores = leading;
  scores.append({query.sym_size(-2), key.sym_size(-2)});
  TORCH_CHECK(at::is_expandable_to(mask->sym_sizes(), scores),
              "sdpa_rocm: attn_mask must broadcast to the scores, ", c10::SymIntArrayRef(scores),
              ", got shape ", mask->sym_sizes());
  return scores.size() == 4 || mask->dim() <= 2 ? *mask : as_4d(checked_when_run(*mask), leading);
}

const c10::OperatorHandle& attention() {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("sdpa_rocm::attention", "");
  return op;
}

template <bool is_lower_right>
at::Tensor scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                        const at::Tensor& value, Optional attn_mask,
                                        double dropout_p, bool is_causal,
                                        std::optional<double> scale, bool enable_gqa,
                                        Optional key_lengths, Optional query_lengths) {
  return SdpaCall(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa,
                  key_lengths, query_lengths, is_lower_right)
      .run();
}

}  // namespace

SdpaCall::SdpaCall(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                   Optional attn_mask, double dropout_p, bool is_causal,
                   std::optional<double> scale, bool enable_gqa, Optional key_lengths,
                   Optional query_lengths, bool is_lower_right)
    : stack_(attention().schema().arguments().size()) {
  check_memory("query", query);
  check_memory("key", key);
  check_memory("value", value);
  if (is_given(attn_mask)) check_memory("attn_mask", *attn_mask);
  TORCH_CHECK(query.dim() >= 2 && key.dim() >= 2 && value.dim() >= 2,
              "sdpa_rocm: query, key and value must have at least 2 dimensions, got shapes ",
              query.sym_sizes(), ", ", key.sym_sizes(), " and ", value.sym_sizes());
  Sizes& leading = leading_;
  leading = leading_sizes(query);
  leading = broadcast(leading, "key", ungrouped_sizes("key", key, query, enable_gqa));
  leading = broadcast(leading, "value", ungrouped_sizes("value", value, query, enable_gqa));

  // K and V stay grouped if they agree, and if their last leading dimension is not the batch.
  Sizes key_leading = leading;
  if (leading.size() >= 2 && heads_of(key) == heads_of(value)) key_leading.back() = heads_of(key);
  const c10::SymInt key_heads = key_leading.empty() ? 1 : key_leading.back();

  Call call = this->call();
  if (is_lower_right && (is_given(key_lengths) || is_given(query_lengths))) {
    call.set(
        "diagonal_offsets",  // An alignment would follow the lengths.
        at::full_symint({leading.empty() ? 1 : leading[0]}, key.sym_size(-2) - query.sym_size(-2),
                        query.options().dtype(at::kLong)));
  } else {
    static const c10::IValue top_left("top_left"), bottom_right("bottom_right");
    call.set("alignment", is_lower_right ? bottom_right : top_left);
  }
  call.set("query", as_4d(query, leading));
  call.set("key", as_4d(with_heads(key, key_heads), key_leading));
  call.set("value", as_4d(with_heads(value, key_heads), key_leading));
  call.set("key_lengths", key_lengths);
  call.set("query_lengths", query_lengths);
  call.set("bias", mask_as_4d(attn_mask, leading, query, key));
  call.set("is_causal", is_causal);
  call.set("scale", scale);
  call.set("dropout_p", dropout_p);
}

Call SdpaCall::call() { return {attention().schema(), stack_}; }

at::Tensor SdpaCall::run() && {
  if (Call call = this->call(); call.get<double>("dropout_p") > 0) {
    call.set("dropout_seed", at::randint(INT64_MAX, {1}, call.input(0).options().dtype(at::kLong)));
  }
  attention().callBoxed(stack_);
  at::Tensor output = std::move(stack_[0]).toTensor();
  if (leading_.size() == 2) return output;
  leading_.append({output.sym_size(2), output.sym_size(3)});
  return output.reshape_symint(leading_);
}

TORCH_LIBRARY_IMPL(sdpa_rocm, CompositeImplicitAutograd, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(scaled_dot_product_attention<false>));
}

TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) {
  library.def(
      "lower_right_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
      "float dropout_p, bool is_causal, float? scale, bool enable_gqa, Tensor? key_lengths, "
      "Tensor? query_lengths) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.def("checked_mask(Tensor mask) -> Tensor", {at::Tag::pt2_compliant_tag});
}
TORCH_LIBRARY_IMPL(_sdpa_rocm, CompositeImplicitAutograd, library) {
  library.impl("lower_right_attention", TORCH_FN(scaled_dot_product_attention<true>));
}
TORCH_LIBRARY_IMPL(_sdpa_rocm, CompositeExplicitAutograd, library) {
  library.impl("checked_mask", TORCH_FN(checked_mask));
}

}  // namespace sdpa_rocm
