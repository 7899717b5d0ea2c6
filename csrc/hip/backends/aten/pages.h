// Keys and values out of their pages, scaled and in the accumulation type.
#pragma once

#include "problem/problem.h"

namespace sdpa_rocm {

// For the CPU backend: keys `begin` to `end` of the sequences whose rows of the block table are
// given, as [sequences, Hk, keys, D]. It reads no other slot or entry.
at::Tensor gather_keys(const Problem& problem, const at::Tensor& cache, const at::Tensor& scale,
                       const at::Tensor& table_rows, int64_t begin, int64_t end);

// For the reference backend: the same problem with each sequence's pages copied into one tensor.
// A page that is out of range is hidden by a bias.
Problem without_pages(Problem problem);

}  // namespace sdpa_rocm
