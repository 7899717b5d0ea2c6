// The whole problem at once, with a dense mask built on the inputs' device.
#include <ATen/TensorIndexing.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "attention.h"
#include "backends/backends.h"
#include "dropout.h"
#include "pages.h"
#include "problem/call.h"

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

// Each sequence becomes a batch element with room for all the tokens, so none meets another's keys.
void run_step(const Problem& problem, const Results& results) {
  clear(problem, results);
  if (problem.sequences() == 0) return;
  const Sequences runs = sequences_of(problem);
  const at::Tensor origins = runs.query_origin.slice(0, 1, -1);
  const at::Tensor tokens = at::arange(problem.queries.size, origins.options());
  const int64_t last = problem.queries.size - 1;
  Problem padded = problem;
  padded.batch = problem.sequences();
  padded.query = as_tokens(problem.query)
                     .index({origins.unsqueeze(1).add(tokens).clamp_max_(last)})
                     .transpose(1, 2);
  padded.queries = {problem.queries.size, problem.queries.size, runs.query_length.slice(0, 1, -1)};
  const Results computed = allocate_results(padded);
  run_reference(padded, computed);

  const at::Tensor owners =
      at::searchsorted(origins, tokens, false, /*right=*/true).sub_(1).clamp_min_(0);
  const at::Tensor rows = tokens.sub(origins.take(owners));
  const at::Tensor is_live = rows.ge(0).logical_and_(rows.lt(padded.queries.lengths.take(owners)));
  const auto copy_live = [&](const at::Tensor& from, const at::Tensor& to) {
    const at::Tensor own = from.transpose(1, 2).index({owners, rows.clamp_min(0)});
    to.copy_(as_one_element(own).where(is_live.unsqueeze(1), to));
  };
  copy_live(computed.output, results.output);
  copy_live(computed.logsumexp.unsqueeze(3), results.logsumexp.unsqueeze(3));
}

}  // namespace

void run_reference(const Problem& problem, const Results& results) {
  if (problem.is_step()) return run_step(problem, results);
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
