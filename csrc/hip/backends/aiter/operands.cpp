#include "operands.h"

#include <ATen/ops/empty.h>

namespace sdpa_rocm {

at::Tensor part(const at::Tensor& tensor, int64_t dim, int64_t begin, int64_t end) {
  const bool is_whole = !tensor.defined() || (begin == 0 && end >= tensor.size(dim));
  return is_whole ? tensor : tensor.slice(dim, begin, end);
}

Problem elements_of(Problem problem, int64_t begin, int64_t end) {
  if (begin == 0 && end >= problem.batch) return problem;  // as a packed batch always is
  for (at::Tensor* tensor : {&problem.query, &problem.key, &problem.value})
    *tensor = part(*tensor, 0, begin, end);
  for (at::Tensor* tensor : problem.per_batch_tensors()) *tensor = part(*tensor, 0, begin, end);
  problem.batch = problem.query.size(0);
  return problem;
}

AsmRows asm_rows(const at::Tensor& tensor) {
  const auto bytes = [&](int64_t stride) {
    return static_cast<uint32_t>(stride * tensor.element_size());
  };
  return {tensor.const_data_ptr(), bytes(used_stride(tensor, 0)), bytes(used_stride(tensor, 1)),
          bytes(row_stride(tensor))};
}

int64_t rows_per_element(const at::Tensor& tensor) {
  return used_stride(tensor, 0) / row_stride(tensor);
}

Groups add_groups(KernelLaunch& glue, const Problem& problem, const AsmSchedule& schedule,
                  const at::Tensor& like_query) {
  if (schedule.dense) return {};
  const int64_t sequences = problem.sequences();
  const at::Tensor all = at::empty({3, 4, sequences + 1}, like_query.options().dtype(at::kInt));
  glue.arguments.groups = {glue.pointer("the groups", all, true), i32(sequences),
                           i32(rows_per_element(like_query)), i32(rows_per_element(problem.key))};
  return {all, all[0], all[1], all[2]};
}

AsmGroups asm_groups(const at::Tensor& arrays) {
  if (!arrays.defined()) return {};
  const auto array = [&](int index) {
    return arrays.const_data_ptr<int32_t>() + index * arrays.stride(0);
  };
  return {array(0), array(1), array(2), array(3)};
}

}  // namespace sdpa_rocm
