// The operators' parameters, and the problem that a call becomes once validated.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string_view>

#include "runtime/gpu.h"

namespace sdpa_rocm {

struct Operator {
  std::string_view name, parameters;
};

inline constexpr Operator kAttention{
    "attention",
    "Tensor query, Tensor key, Tensor value, Tensor? key_lengths=None, Tensor? query_lengths=None, "
    "Tensor? key_starts=None, Tensor? diagonal_offsets=None, Tensor? bias=None, "
    "bool is_causal=False, str? alignment=None, SymInt? window_left=None, "
    "SymInt? window_right=None, float? scale=None, float? softcap=None, float dropout_p=0.0, "
    "Tensor? dropout_seed=None, Tensor? sinks=None, Tensor? alibi_slopes=None"};
inline constexpr Operator kVarlen{
    "varlen_attention",
    "Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, bool is_causal=False, SymInt? window_left=None, "
    "SymInt? window_right=None, float? scale=None, float? softcap=None, float dropout_p=0.0, "
    "Tensor? dropout_seed=None, Tensor? sinks=None, Tensor? alibi_slopes=None"};
inline constexpr Operator kPaged{
    "paged_attention",
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor key_lengths, "
    "Tensor? query_lengths=None, Tensor? key_scale=None, Tensor? value_scale=None, "
    "SymInt? window_left=None, float? scale=None, float? softcap=None, Tensor? sinks=None, "
    "Tensor? alibi_slopes=None, Tensor? cu_seqlens_q=None, SymInt? max_seqlen_q=None"};
inline constexpr std::array kOperators{&kAttention, &kVarlen, &kPaged};

// Row i sees keys i + d - left to i + d + right; an absent side is unbounded. Causal is right = 0.
// The diagonal d is the diagonal offset if given, else by the alignment.
struct Band {
  std::optional<int64_t> left;
  std::optional<int64_t> right;
  bool bottom_right;
};

// The key and value are then caches, [pages, Hk, page size, D].
struct Paging {
  at::Tensor block_table;
  at::Tensor key_scale, value_scale;  // one value, or one per key head
};

// The sequences of the queries, or of the keys. With no tensor given they are dense.
struct Seqlens {
  int64_t size;                // of a batch element; if paged, what a row of the table can hold
  int64_t longest;             // by the caller's word
  at::Tensor lengths, starts;  // if padded or paged; stepped by stride(0)
  // If packed: rising int32s that cut the one batch element into the sequences, and a run of
  // padding at each end.
  at::Tensor offsets;
  std::optional<Paging> paging;
  // Over pages, the caller's offsets stand in their place, and the backend cuts by them.
  at::Tensor raw_offsets;

  bool is_padded() const { return lengths.defined() || starts.defined(); }
  bool is_packed() const { return offsets.defined() || raw_offsets.defined(); }
};

// What a call asks for beyond lengths, a band and a scale. Faster kernels serve those they list.
using Features = c10::SmallVector<std::string_view, 6>;

// Absent tensors are undefined.
struct Problem {
  const Gpu* gpu;  // null on the CPU
  at::Tensor query, key, value;
  Seqlens keys, queries;
  at::Tensor diagonal_offsets;
  at::Tensor bias;  // a [B, Hq, Sq, Sk] view
  int64_t batch, heads, key_heads, head_dim, value_dim;
  Band band;
  double scale;
  std::optional<double> softcap;
  double dropout_p;
  at::Tensor dropout_seed;
  Features features;
  at::Tensor sinks;         // [Hq]
  at::Tensor alibi_slopes;  // [Hq], or one row of them for each sequence

  int64_t runs() const {
    if (queries.raw_offsets.defined()) return queries.raw_offsets.size(0) + 1;
    return queries.is_packed() ? queries.offsets.size(0) - 1 : batch;
  }
  int64_t first_sequence() const { return queries.is_packed(); }  // the run that the caller calls 0
  int64_t sequences() const { return runs() - 2 * first_sequence(); }
  std::array<at::Tensor*, 4> per_batch_tensors() {
    return {&keys.lengths, &queries.lengths, &keys.starts, &diagonal_offsets};
  }
  // Packed queries over pages: what a server runs at once.
  bool is_step() const { return keys.paging && queries.is_packed(); }
  // MLA: each value is the first columns of its key.
  bool is_latent() const {
    return keys.paging && value.const_data_ptr() == key.const_data_ptr() &&
           value.strides() == key.strides() && value_dim <= head_dim;
  }
  bool has_rows() const { return batch > 0 && heads > 0 && queries.size > 0; }
  bool is_ragged() const { return batch > 1 && (keys.is_padded() || queries.is_padded()); }
  bool has_bias_by_batch() const { return batch > 1 && bias.defined() && bias.stride(0) != 0; }
  // A weight is dropped if its 32-bit random number is below this.
  uint32_t dropout_threshold() const { return dropout_p * 0x1p32; }
};

}  // namespace sdpa_rocm
