#include "pages.h"

#include <ATen/ops/arange.h>

#include <utility>

#include "attention.h"
#include "problem/per_batch.h"

namespace sdpa_rocm {

at::Tensor gather_keys(const Problem& problem, const at::Tensor& cache, const at::Tensor& scale,
                       const at::Tensor& table_rows, int64_t begin, int64_t end) {
  const int64_t page_size = cache.size(2), first_entry = begin / page_size;
  const at::Tensor ids = table_rows.slice(1, first_entry, (end - 1) / page_size + 1).to(at::kLong);
  const at::Tensor keys = at::arange(begin, end, at::kLong);
  const at::Tensor pages = ids.index_select(1, keys.floor_divide(page_size).sub_(first_entry));
  const c10::List<std::optional<at::Tensor>> slots{pages, keys.remainder(page_size)};
  const at::Tensor rows = cache.transpose(1, 2).index(slots).to(accumulation_type(problem));
  if (scale.defined()) rows.mul_(scale.reshape({-1, 1}));
  return rows.transpose(1, 2);
}

Problem without_pages(Problem problem) {
  const Paging paging = *std::exchange(problem.keys.paging, std::nullopt);
  const int64_t pages = problem.key.size(0), page_size = problem.key.size(2);
  at::Tensor table = as_int64(paging.block_table, problem.query.device());
  if (!problem.gpu) {
    const auto longest = as_int64(problem.keys.lengths, at::kCPU).max().item<int64_t>();
    table = table.slice(1, 0, (longest + page_size - 1) / page_size);
  }
  if (pages == 0) table = table.slice(1, 0, 0);
  const at::Tensor is_missing = table.lt(0).logical_or_(table.ge(pages));
  const at::Tensor ids = table.masked_fill(is_missing, 0).flatten();

  const auto gathered = [&](const at::Tensor& cache, const at::Tensor& scale) {
    at::Tensor rows = cache.index_select(0, ids).to(accumulation_type(problem));
    if (scale.defined()) rows.mul_(scale.reshape({-1, 1, 1}));
    rows.masked_fill_(is_missing.reshape({-1, 1, 1, 1}), 0);
    return rows.unflatten(0, table.sizes()).transpose(1, 2).flatten(2, 3);
  };
  problem.key = gathered(problem.key, paging.key_scale);
  problem.value = gathered(problem.value, paging.value_scale);
  if (problem.gpu) {
    problem.bias =
        is_missing.logical_not().repeat_interleave(page_size, 1).unsqueeze(1).unsqueeze(1);
  }
  problem.keys.size = problem.keys.longest = problem.key.size(2);
  return problem;
}

}  // namespace sdpa_rocm
