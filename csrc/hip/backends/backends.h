// Each backend carries out a choice, and writes every element of the results, whatever their
// strides. The problem has at least one row.
#pragma once

#include "problem/caches.h"
#include "select/choice.h"

namespace sdpa_rocm {

void run_cpu(const Problem& problem, const Results& results);
void run_reference(const Problem& problem, const Results& results);
void run_aiter(const Problem& problem, const Choice& choice, const Results& results);
// Returns whether it wrote the residual.
bool run_generated(const Problem& problem, const Choice& choice, const Results& results);

// For a write that has a token to store, and a slot to store it in.
void write_with_aten(const CacheWrite& write);
void write_with_kernel(const CacheWrite& write, const Choice& choice);

// Each row's share of the sinks' gradient, [B, Hq, Sq], if it sees no key.
at::Tensor sink_grads_without_keys(const Problem& problem, const Backward& backward);

// Backward, for a problem that also has at least one key.
void run_cpu(const Problem& problem, const Backward& backward, const Gradients& gradients);
void run_reference(const Problem& problem, const Backward& backward, const Gradients& gradients);
void run_aiter(const Problem& problem, const Choice& choice, const Backward& backward,
               const Gradients& gradients);
void run_generated(const Problem& problem, const Choice& choice, const Backward& backward,
                   const Gradients& gradients);

}  // namespace sdpa_rocm
