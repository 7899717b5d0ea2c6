// The tensors that a call writes: allocated by us, or given by the caller and checked.
#pragma once

#include "problem.h"

namespace sdpa_rocm {

// Fills the residual if the kernel that ran keeps none, as kernels/common/residual.py has it.
inline constexpr int8_t kUnknownResidual = -128;

class Call;

struct Results {
  at::Tensor output;
  at::Tensor logsumexp;
  at::Tensor residual;  // int8, contiguous and of the output's shape; often undefined
};

Results allocate_results(const Problem& problem);
at::Tensor allocate_output(const Problem& problem);

// For a dense tensor with the batch, heads and rows of `like`, and its order of the last two.
std::array<int64_t, 4> dense_strides(const Problem& problem, const at::Tensor& like,
                                     int64_t columns);
at::Tensor allocate_dense(const Problem& problem, const at::Tensor& like, int64_t columns);

void check_results(const Call& call, const Problem& problem, const Results& results);

}  // namespace sdpa_rocm
