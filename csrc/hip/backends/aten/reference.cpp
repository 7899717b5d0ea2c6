// The whole problem at once, with a dense mask built on the inputs' device.
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "attention.h"
#include "backends/backends.h"
#include "dropout.h"
#include "pages.h"

namespace sdpa_rocm {
namespace {

Block whole_block(const Problem& problem) {
  const Sequences sequences = sequences_of(problem);
  const auto indices = [&](int64_t count) {
    return at::arange(count, sequences.key_length.options());
  };
  // The sequence that each row belongs to.
  at::Tensor owner = indices(problem.batch).view({-1, 1, 1, 1});
  if (problem.queries.is_packed()) {
    owner = at::searchsorted(sequences.query_origin, indices(problem.queries.size), false,
                             /*right=*/true)
                .sub(1)
                .view({1, 1, -1, 1});
  }
  const at::Tensor rows =
      indices(problem.queries.size).unsqueeze(1).sub(sequences.query_origin.take(owner));
  const at::Tensor keys = indices(problem.keys.size).sub(sequences.key_origin.take(owner));
  const at::Tensor hidden = keys.lt(sequences.key_start.take(owner))
                                .logical_or(keys.ge(sequences.key_length.take(owner)))
                                .logical_or(rows.ge(sequences.query_length.take(owner)))
                                .logical_or_(keys.lt(rows.add(sequences.band_low.take(owner))))
                                .logical_or_(keys.gt(rows.add(sequences.band_high.take(owner))));

  const at::ScalarType type = accumulation_type(problem);
  // A zero weight does not stop a NaN in a padded key or value.
  const at::Tensor unseen = hidden.all(2, /*keepdim=*/true).mT();
  const at::Tensor number = owner.sub(problem.first_sequence()), sinks = sinks_of_rows(problem);
  return {problem.query.to(type),
          problem.key.to(type).masked_fill(unseen, 0),
          problem.value.to(type).masked_fill(unseen, 0),
          problem.bias,
          hidden,
          kept_weights(problem, number, rows, keys),
          alibi_of(problem, number, sequences.diagonal.take(owner), rows, keys),
          sinks.defined() ? sinks.unsqueeze(-1) : sinks};
}

}  // namespace

void run_reference(const Problem& problem, const Results& results) {
  if (problem.keys.paging) return run_reference(without_pages(problem), results);
  if (problem.keys.size == 0) return clear(problem, results);
  const Results computed = attend_densely(problem, whole_block(problem));
  results.output.copy_(computed.output);
  results.logsumexp.copy_(computed.logsumexp);
}

void run_reference(const Problem& problem, const Backward& backward, const Gradients& gradients) {
  Gradients computed = differentiate_densely(
      problem, whole_block(problem), {backward.grad_output, backward.grad_logsumexp}, gradients);
  if (computed.bias.defined()) computed.bias = computed.bias.sum_to_size(gradients.bias.sizes());
  if (computed.sinks.defined()) computed.sinks = computed.sinks.sum(2).sum(0);
  copy_wanted(computed, gradients);
}

}  // namespace sdpa_rocm
