// From tensors to what AITER's kernels take, forward and backward alike.
#pragma once

#include "asm_loader/asm_launch.h"
#include "plan.h"

namespace sdpa_rocm {

// A slice, or the tensor itself if that is all of it or it is undefined.
at::Tensor part(const at::Tensor& tensor, int64_t dim, int64_t begin, int64_t end);
Problem elements_of(Problem problem, int64_t begin, int64_t end);

AsmRows asm_rows(const at::Tensor& tensor);
int64_t rows_per_element(const at::Tensor& tensor);

// Each holds the four arrays of an AsmGroups: for the rows that end on the diagonal, for those
// that see every key, and for both together.
struct Groups {
  at::Tensor causal, plain, both;
};

// Launches asm_prepare. The rows are counted as in `like_query` and the problem's key.
Groups prepare_groups(const Problem& problem, const Plan& plan, const at::Tensor& like_query);

// All null for an undefined tensor.
AsmGroups asm_groups(const at::Tensor& arrays);

}  // namespace sdpa_rocm
