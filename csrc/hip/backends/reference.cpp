// The whole problem at once, with a dense mask built on the inputs' device.
#include <ATen/ops/arange.h>

#include "aten_attention.h"
#include "backends.h"

namespace sdpa_rocm {

void run_reference(const Problem& problem, const Results& results) {
  if (problem.keys == 0) return clear(results);
  const Sequences sequences = sequences_of(problem);
  const auto per_batch = [](const at::Tensor& values) { return values.view({-1, 1, 1, 1}); };
  const at::Tensor rows = at::arange(problem.queries, sequences.key_length.options()).unsqueeze(1);
  const at::Tensor keys = at::arange(problem.keys, sequences.key_length.options());

  const at::Tensor padded_key =
      keys.lt(per_batch(sequences.key_start)).logical_or(keys.ge(per_batch(sequences.key_length)));
  const at::Tensor hidden = padded_key.logical_or(rows.ge(per_batch(sequences.query_length)))
                                .logical_or_(keys.lt(rows.add(per_batch(sequences.band_low))))
                                .logical_or_(keys.gt(rows.add(per_batch(sequences.band_high))));

  const at::ScalarType type = accumulation_type(problem);
  // A zero weight does not stop a NaN in a padded value.
  const at::Tensor value = problem.value.to(type).masked_fill(padded_key.mT(), 0);
  const Results computed = attend_densely(problem, problem.query.to(type), problem.key.to(type),
                                          value, problem.bias, hidden);
  results.output.copy_(computed.output);
  results.logsumexp.copy_(computed.logsumexp);
}

}  // namespace sdpa_rocm
