// Whether AITER's backward kernels can differentiate a problem, and with which one.
// Launches nothing.
//
// A launch writes dK and dV and does not add to them, so one kernel must take all the rows.
#pragma once

#include <variant>

#include "asm_limits.h"
#include "asm_loader/library.h"
#include "problem/gradients.h"

namespace sdpa_rocm {

struct AsmBackwardSchedule {
  std::shared_ptr<const AsmFile> file;
  // A kernel without groups gets the rows from here on, and this many keys.
  int64_t first_row, keys;
  int64_t elements_per_launch;
};

std::variant<AsmBackwardSchedule, Refusal> schedule_asm_backward(const Problem& problem,
                                                                 const Gradients& gradients,
                                                                 bool must_be_faster);

// For the [elements, Hq, Sk, D] parts of dK or dV, one for each head of the query. For a
// grouped kernel its elements start on the same rows as those of `grad_key`, which is dense.
std::array<int64_t, 4> strides_of_parts(const Problem& problem, const at::Tensor& grad_key,
                                        int64_t elements, bool is_grouped);

}  // namespace sdpa_rocm
