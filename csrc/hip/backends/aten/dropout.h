#pragma once

#include "problem/problem.h"

namespace sdpa_rocm {

// Which weights of a block [B, Hq, rows, keys] dropout keeps; undefined without dropout. The
// int64 indices broadcast to the block. docs/operators.md gives the layout.
at::Tensor kept_weights(const Problem& problem, const at::Tensor& sequences, const at::Tensor& rows,
                        const at::Tensor& keys);

}  // namespace sdpa_rocm
