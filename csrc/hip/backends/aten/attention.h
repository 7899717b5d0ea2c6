// Attention in plain ATen operators: the pieces that the CPU and reference backends share.
#pragma once

#include "problem/gradients.h"

namespace sdpa_rocm {

// Each is an int64 per sequence. Row i < query_length sees the keys in [key_start, key_length) that
// lie from i + band_low to i + band_high. Those indices count from the origins.
struct Sequences {
  at::Tensor query_length, key_start, key_length, band_low, band_high, query_origin, key_origin,
      diagonal;
};

Sequences sequences_of(const Problem& problem);

// fp32, or fp64 where the inputs are fp64 or PyTorch is set to round fp32 products.
at::ScalarType accumulation_type(const Problem& problem);

// Scores that are formed all at once. Q, K and V are in the accumulation type, with at least one
// key. The rest broadcast to the scores, or are undefined.
struct Block {
  at::Tensor query, key, value, bias, hidden, kept;
  at::Tensor alibi, sinks;
};

// [B, Hq, Sq] in the accumulation type, with -inf in the padded rows; undefined without sinks.
at::Tensor sinks_of_rows(const Problem& problem);

// What ALiBi adds. The int64 arguments broadcast to the scores, and have one head.
at::Tensor alibi_of(const Problem& problem, const at::Tensor& sequences,
                    const at::Tensor& diagonals, const at::Tensor& rows, const at::Tensor& keys);

Results attend_densely(const Problem& problem, const Block& block);

// Computes those that are defined in `wanted`; for the bias, the gradient of every score, and for
// the sinks each row's share. It forms the softmax anew, since the saved logsumexp is too coarse
// for fp64.
Gradients differentiate_densely(const Problem& problem, const Block& block, const Results& grads,
                                const Gradients& wanted);

// The results of rows that see no key.
void clear(const Problem& problem, const Results& results);

}  // namespace sdpa_rocm
