#include "aiter_rows.h"

namespace sdpa_rocm {
namespace {

RowSplit split_rows(const Problem& problem) {
  if (!problem.band.right) return {};
  const int64_t aligned = problem.band.bottom_right ? problem.keys.size - problem.queries.size : 0;
  const int64_t diagonal =
      aligned + std::min(*problem.band.right, problem.queries.size + problem.keys.size);
  if (diagonal >= problem.keys.size - 1) return {};
  const int64_t end = std::min(problem.keys.size - diagonal, problem.queries.size);
  return {std::max<int64_t>(-diagonal, 0), end, end + diagonal};
}

// Whether no live row can lie below the point where the diagonal leaves the keys.
bool ends_on_the_diagonal(const Problem& problem) {
  if (problem.diagonal_offsets.defined()) return false;
  if (problem.band.bottom_right) return *problem.band.right == 0;
  if (!problem.keys.lengths.defined())
    return *problem.band.right <= problem.keys.size - problem.queries.size;
  return *problem.band.right == 0 && problem.queries.size <= problem.keys.size &&
         problem.keys.lengths.is_same(problem.queries.lengths);
}

}  // namespace

bool has_device_lengths(const Problem& problem) {
  return problem.keys.is_padded() || problem.queries.is_padded() || problem.queries.is_packed() ||
         (problem.diagonal_offsets.defined() && problem.band.right);
}

RowRuns row_runs(const Problem& problem) {
  if (has_device_lengths(problem)) {
    const bool is_causal = problem.band.right.has_value();
    return {std::nullopt, is_causal, !is_causal || !ends_on_the_diagonal(problem)};
  }
  const RowSplit split = split_rows(problem);
  return {split, split.diagonal_end > 0, split.diagonal_end < problem.queries.size};
}

}  // namespace sdpa_rocm
