#pragma once

#include "problem/problem.h"

namespace sdpa_rocm {

// A weight is dropped if its 32-bit random number is below this.
inline uint32_t dropout_threshold(const Problem& problem) { return problem.dropout_p * 0x1p32; }

// Which weights of a block [B, Hq, rows, keys] dropout keeps; undefined without dropout. The
// int64 indices broadcast to the block. docs/operators.md gives the layout.
at::Tensor kept_weights(const Problem& problem, const at::Tensor& sequences, const at::Tensor& rows,
                        const at::Tensor& keys);

}  // namespace sdpa_rocm
