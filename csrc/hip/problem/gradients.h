// What the backward pass is given beyond the problem, and what it returns.
#pragma once

#include "results.h"

namespace sdpa_rocm {

struct Backward {
  Results saved;
  at::Tensor grad_output;
  at::Tensor grad_logsumexp;  // undefined if the loss does not use it
};

struct Wanted {
  bool query, key, value, bias, sinks;

  bool all_three() const { return query && key && value; }
};

// Each is undefined unless wanted. The bias's is contiguous, with the bias's own sizes in 4-D.
struct Gradients {
  at::Tensor query, key, value, bias, sinks;

  std::array<at::Tensor, 5> all() const { return {query, key, value, bias, sinks}; }
};

// Throws unless the tensors fit the problem. An absent gradient of the output counts as zeros.
Backward checked_backward(const Problem& problem, const Results& saved, const Results& grads);

Gradients allocate_gradients(const Problem& problem, Wanted wanted, at::IntArrayRef bias_sizes);

// Copies each defined gradient of `from` that is not already the one in `to`.
void copy_wanted(const Gradients& from, const Gradients& to);

}  // namespace sdpa_rocm
