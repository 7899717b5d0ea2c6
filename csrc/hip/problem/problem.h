// A call as it arrives, and the problem that it becomes once validated.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string_view>

#include "runtime/gpu.h"

namespace sdpa_rocm {

using OptionalTensor = std::optional<at::Tensor>;

// The arguments of `attention`, in the schema's order.
struct Call {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  const OptionalTensor& key_lengths;
  const OptionalTensor& query_lengths;
  const OptionalTensor& key_starts;
  const OptionalTensor& diagonal_offsets;
  const OptionalTensor& bias;
  bool is_causal;
  std::optional<std::string_view> alignment;
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;
  std::optional<double> scale;
  std::optional<double> softcap;
  double dropout_p;
  const OptionalTensor& dropout_seed;
};

// Row i sees keys i + d - left to i + d + right; an absent side is unbounded. Causal is right = 0.
// The diagonal d is the diagonal offset if given, else by the alignment.
struct Band {
  std::optional<int64_t> left;
  std::optional<int64_t> right;
  bool bottom_right;
};

// The sequences of a packed batch lie end to end in its one element. The two tensors of lengths
// then hold their `sequences + 1` rising int32 offsets, and the first and last sequence are
// padding.
struct Packing {
  int64_t sequences;
  int64_t most_queries, most_keys;  // of one sequence, by the caller's word
};

// The key and value of a paged problem are caches, [pages, Hk, page size, D], and `keys` is what a
// row of the table can hold.
struct Paging {
  at::Tensor block_table;
  at::Tensor key_scale, value_scale;  // one value, or one per key head
};

// Absent tensors are undefined.
struct Problem {
  const Gpu* gpu;  // null on the CPU
  at::Tensor query, key, value;
  at::Tensor key_lengths, query_lengths, key_starts, diagonal_offsets;  // stepped by stride(0)
  at::Tensor bias;                                                      // a [B, Hq, Sq, Sk] view
  int64_t batch, heads, key_heads, queries, keys, head_dim, value_dim;
  Band band;
  double scale;
  std::optional<double> softcap;
  double dropout_p;
  at::Tensor dropout_seed;
  std::optional<Packing> packing;
  std::optional<Paging> paging;
  bool keeps_residual = false;  // of the output, for backward

  int64_t sequences() const { return packing ? packing->sequences : batch; }
  int64_t most_queries() const { return packing ? packing->most_queries : queries; }
  int64_t most_keys() const { return packing ? packing->most_keys : keys; }
  int64_t first_sequence() const { return packing ? 1 : 0; }  // the one that the caller calls 0
  std::array<at::Tensor*, 4> per_batch_tensors() {
    return {&key_lengths, &query_lengths, &key_starts, &diagonal_offsets};
  }
  bool has_rows() const { return batch > 0 && heads > 0 && queries > 0; }
};

// Throws, naming the argument, unless the call is one that the contract allows.
Problem validate(const Call& call);

// For a caller that has checked the ranks of Q, K and V, and K and V against Q, by rules of its
// own.
Problem validate_with_keys(const Call& call, int64_t keys);

}  // namespace sdpa_rocm
