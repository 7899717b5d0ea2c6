// A call of `paged_attention`, as a causal problem whose keys lie in pages.
#pragma once

#include "problem.h"

namespace sdpa_rocm {

// The arguments of `paged_attention`, in the schema's order.
struct PagedCall {
  const at::Tensor& query;
  const at::Tensor& key_cache;
  const at::Tensor& value_cache;
  const at::Tensor& block_table;
  const at::Tensor& key_lengths;
  const OptionalTensor& query_lengths;
  const OptionalTensor& key_scale;
  const OptionalTensor& value_scale;
  std::optional<int64_t> window_left;
  std::optional<double> scale;
  std::optional<double> softcap;
};

Problem validate(const PagedCall& call);

}  // namespace sdpa_rocm
