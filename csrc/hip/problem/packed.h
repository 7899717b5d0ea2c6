// A call of `varlen_attention`, as a problem with one batch element that holds every sequence.
#pragma once

#include "problem.h"

namespace sdpa_rocm {

// The arguments of `varlen_attention`, in the schema's order.
struct PackedCall {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  const at::Tensor& cu_seqlens_q;
  const at::Tensor& cu_seqlens_k;
  int64_t max_seqlen_q;
  int64_t max_seqlen_k;
  bool is_causal;
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;
  std::optional<double> scale;
  std::optional<double> softcap;
  double dropout_p;
  const OptionalTensor& dropout_seed;
};

Problem validate(const PackedCall& call);

// Between [tokens, H, D] and [1, H, tokens, D].
inline at::Tensor as_one_element(const at::Tensor& packed) {
  return packed.transpose(0, 1).unsqueeze(0);
}
inline at::Tensor as_tokens(const at::Tensor& element) {
  return element.squeeze(0).transpose(0, 1);
}

}  // namespace sdpa_rocm
