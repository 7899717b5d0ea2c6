// The tensors that a call writes: allocated by us, or given by the caller and checked.
#pragma once

#include "problem.h"

namespace sdpa_rocm {

struct Results {
  at::Tensor output;
  at::Tensor logsumexp;
};

Results allocate_results(const Problem& problem);
at::Tensor allocate_output(const Problem& problem);
std::array<int64_t, 4> output_strides(const Problem& problem);

void check_results(const Call& call, const Problem& problem, const Results& results);

}  // namespace sdpa_rocm
