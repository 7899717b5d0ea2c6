// Attention in plain ATen operators: the pieces that the CPU and reference backends share.
#pragma once

#include "problem/results.h"

namespace sdpa_rocm {

// Each is an int64 [B]. Row i < query_length sees the keys in [key_start, key_length) that lie
// from i + band_low to i + band_high.
struct Sequences {
  at::Tensor query_length, key_start, key_length, band_low, band_high;
};

Sequences sequences_of(const Problem& problem);

// fp32, or fp64 where the inputs are fp64 or PyTorch is set to round fp32 products.
at::ScalarType accumulation_type(const Problem& problem);

// Forms all the scores of the given blocks, which are in the accumulation type. `bias` and
// `hidden` broadcast to the scores, or are undefined. There is at least one key.
Results attend_densely(const Problem& problem, const at::Tensor& query, const at::Tensor& key,
                       const at::Tensor& value, const at::Tensor& bias, const at::Tensor& hidden);

// The results of rows that see no key.
void clear(const Results& results);

}  // namespace sdpa_rocm
