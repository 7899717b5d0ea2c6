// From tensors to what AITER's kernels take, forward and backward alike.
#pragma once

#include "asm_loader/asm_launch.h"
#include "launch/kernel_launch.h"
#include "select/aiter_limits.h"

namespace sdpa_rocm {

// A slice, or the tensor itself if that is all of it or it is undefined.
at::Tensor part(const at::Tensor& tensor, int64_t dim, int64_t begin, int64_t end);
Problem elements_of(Problem problem, int64_t begin, int64_t end);

AsmRows asm_rows(const at::Tensor& tensor);
int64_t rows_per_element(const at::Tensor& tensor);

// The parts of `all`. Each holds the four arrays of an AsmGroups: for the rows that end on the
// diagonal, for those that see every key, and for both together.
struct Groups {
  at::Tensor all, causal, plain, both;
};

// Makes room for what asm_prepare writes, unless the kernels need no groups. The rows are counted
// as in `like_query` and the problem's key.
Groups add_groups(KernelLaunch& glue, const Problem& problem, const AsmSchedule& schedule,
                  const at::Tensor& like_query);

// All null for an undefined tensor.
AsmGroups asm_groups(const at::Tensor& arrays);

}  // namespace sdpa_rocm
