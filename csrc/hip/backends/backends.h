// Each backend writes every element of the results, whatever their strides.
// The problem has at least one row.
#pragma once

#include "asm_backward_schedule.h"
#include "asm_schedule.h"
#include "problem/gradients.h"

namespace sdpa_rocm {

void run_cpu(const Problem& problem, const Results& results);
void run_reference(const Problem& problem, const Results& results);
void run_asm(const Problem& problem, const AsmSchedule& schedule, const Results& results);
void run_generated(const Problem& problem, const Results& results);

// Backward, for a problem that also has at least one key.
void run_cpu(const Problem& problem, const Backward& backward, const Gradients& gradients);
void run_reference(const Problem& problem, const Backward& backward, const Gradients& gradients);
void run_asm(const Problem& problem, const AsmBackwardSchedule& schedule, const Backward& backward,
             const Gradients& gradients);
void run_generated(const Problem& problem, const Backward& backward, const Gradients& gradients);

// For run_generated. Returns false, having written nothing, if its kernel does not serve the call.
bool try_hopper(const Problem& problem, const Backward& backward, const Gradients& gradients);

}  // namespace sdpa_rocm
