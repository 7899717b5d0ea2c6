// A call of scaled_dot_product_attention, run on our kernels so that a program sees no other
// change.
#pragma once

#include "composite.h"
#include "select/stock.h"

namespace sdpa_rocm {

struct Sdpa {
  at::Tensor query, key, value, mask;  // The mask may be undefined.
  double dropout_p;
  bool is_causal;
  std::optional<double> scale;
  bool enable_gqa;

  std::optional<at::Tensor> attn_mask() const {
    return mask.defined() ? std::optional(mask) : std::nullopt;
  }
  SdpaCall ours() const {
    return {query, key, value, attn_mask(), dropout_p, is_causal, scale, enable_gqa};
  }
};

// `stock` is the kernel that PyTorch would have run.
at::Tensor run_like_stock(Sdpa call, StockKernel stock);

}  // namespace sdpa_rocm
