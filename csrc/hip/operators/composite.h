// PyTorch's scaled_dot_product_attention in terms of `attention`.
#pragma once

#include "problem/call.h"

namespace sdpa_rocm {

class SdpaCall {
 public:
  // With `is_lower_right`, `is_causal` lines the last row up with the last key, padded or not.
  SdpaCall(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
           const std::optional<at::Tensor>& attn_mask, double dropout_p = 0, bool is_causal = false,
           std::optional<double> scale = {}, bool enable_gqa = false,
           const std::optional<at::Tensor>& key_lengths = {},
           const std::optional<at::Tensor>& query_lengths = {}, bool is_lower_right = false);

  // It has no dropout seed yet: only running moves PyTorch's generator on.
  Call call();
  at::Tensor run() &&;

 private:
  std::vector<c10::IValue> stack_;
  c10::SymDimVector leading_;
};

}  // namespace sdpa_rocm
