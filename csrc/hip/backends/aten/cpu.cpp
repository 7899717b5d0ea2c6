// Slices the padding away and walks over blocks of rows, so memory is linear in the lengths.
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>

#include "attention.h"
#include "backends/backends.h"
#include "dropout.h"
#include "pages.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kRowsPerBlock = 128;
constexpr int64_t kElementsPerRun = 1 << 21;

struct Sequence {
  int64_t query_length, key_start, key_length, band_low, band_high, query_origin, key_origin,
      diagonal;

  bool operator==(const Sequence&) const = default;
};

Sequence sequence_at(const Sequences& all, int64_t batch) {
  const auto read = [&](const at::Tensor& values) { return values.accessor<int64_t, 1>()[batch]; };
  return {read(all.query_length), read(all.key_start),    read(all.key_length), read(all.band_low),
          read(all.band_high),    read(all.query_origin), read(all.key_origin), read(all.diagonal)};
}

struct Range {
  int64_t begin, end;

  Range operator+(int64_t shift) const { return {begin + shift, end + shift}; }
  at::Tensor indices() const { return at::arange(begin, end, at::kLong); }
  at::Tensor of(const at::Tensor& tensor, int64_t dim) const {
    return tensor.slice(dim, begin, end);
  }
};

// Where a block lies in the problem's tensors.
struct Region {
  Range batch, rows, keys;

  at::Tensor rows_of(const at::Tensor& tensor) const {
    return tensor.defined() ? rows.of(batch.of(tensor, 0), 2) : tensor;
  }
  at::Tensor keys_of(const at::Tensor& tensor) const { return keys.of(batch.of(tensor, 0), 2); }

  // A dimension of size 1 is broadcast.
  at::Tensor scores_of(at::Tensor tensor) const {
    for (const auto& [dim, range] : {std::pair{0, batch}, {2, rows}, {3, keys}}) {
      if (tensor.defined() && tensor.size(dim) > 1) tensor = range.of(tensor, dim);
    }
    return tensor;
  }
};

using Visit = c10::function_ref<void(const Block&, const Region&)>;

// In the accumulation type.
std::pair<at::Tensor, at::Tensor> keys_and_values(const Problem& problem, const Region& region) {
  if (!problem.keys.paging) {
    const at::ScalarType type = accumulation_type(problem);
    return {region.keys_of(problem.key).to(type), region.keys_of(problem.value).to(type)};
  }
  const auto& [block_table, key_scale, value_scale] = *problem.keys.paging;
  const at::Tensor table_rows = region.batch.of(block_table, 0);
  const auto [begin, end] = region.keys;
  return {gather_keys(problem, problem.key, key_scale, table_rows, begin, end),
          gather_keys(problem, problem.value, value_scale, table_rows, begin, end)};
}

// `numbers` are sequences that all have the same lengths.
void visit_run(const Problem& problem, Range numbers, const Sequence& sequence, Visit visit) {
  const auto [query_length, key_start, key_length, band_low, band_high, query_origin, key_origin,
              diagonal] = sequence;
  const Range seen{std::max(key_start, band_low), std::min(key_length, query_length + band_high)};
  if (query_length == 0 || seen.begin >= seen.end) return;
  const Range batch = problem.queries.is_packed() ? Range{0, 1} : numbers;
  const at::ScalarType type = accumulation_type(problem);
  const auto [key, value] = keys_and_values(
      problem,
      {problem.keys.paging ? numbers + -problem.first_sequence() : batch, {}, seen + key_origin});

  for (int64_t row = 0; row < query_length; row += kRowsPerBlock) {
    const Range rows{row, std::min(row + kRowsPerBlock, query_length)};
    const Range keys{std::max(seen.begin, row + band_low),
                     std::min(seen.end, rows.end + band_high)};
    if (keys.begin >= keys.end) continue;

    const Region region{batch, rows + query_origin, keys + key_origin};
    Block block{region.rows_of(problem.query).to(type), (keys + -seen.begin).of(key, 2),
                (keys + -seen.begin).of(value, 2), region.scores_of(problem.bias)};
    if (keys.begin < rows.end - 1 + band_low || keys.end - 1 > row + band_high) {
      const at::Tensor distance = keys.indices().sub(rows.indices().unsqueeze(1));
      block.hidden = distance.lt(band_low).logical_or_(distance.gt(band_high));
    }
    if (problem.dropout_p > 0 || problem.alibi_slopes.defined()) {
      const at::Tensor own = (numbers + -problem.first_sequence()).indices().view({-1, 1, 1, 1});
      const at::Tensor down = rows.indices().unsqueeze(1), across = keys.indices();
      block.kept = kept_weights(problem, own, down, across);
      block.alibi = alibi_of(problem, own, own.new_full({}, diagonal), down, across);
    }
    if (problem.sinks.defined()) block.sinks = problem.sinks.to(type).view({-1, 1, 1});
    visit(block, region);
  }
}

void for_each_block(const Problem& problem, Visit visit) {
  const Sequences sequences = sequences_of(problem);
  // Neighbours with equal lengths go together while they are small.
  const int64_t rows = std::min(problem.queries.size, kRowsPerBlock);
  const int64_t widths = problem.head_dim + problem.value_dim;
  const int64_t elements =
      problem.heads * (rows * problem.keys.size + (rows + problem.keys.size) * widths);
  const int64_t longest_run = problem.queries.is_packed() ? 1 : kElementsPerRun / elements;
  for (int64_t first = 0, last = 0; first < problem.runs(); first = last) {
    const Sequence sequence = sequence_at(sequences, first);
    do {
      ++last;
    } while (last < problem.runs() && last - first < longest_run &&
             sequence_at(sequences, last) == sequence);
    visit_run(problem, {first, last}, sequence, visit);
  }
}

}  // namespace

void run_cpu(const Problem& problem, const Results& results) {
  clear(problem, results);
  for_each_block(problem, [&](const Block& block, const Region& region) {
    const Results computed = attend_densely(problem, block);
    region.rows_of(results.output).copy_(computed.output);
    region.rows_of(results.logsumexp).copy_(computed.logsumexp);
  });
}

void run_cpu(const Problem& problem, const Backward& backward, const Gradients& gradients) {
  const auto zeros = [&](const at::Tensor& like) {
    return like.defined() ? at::zeros(like.sizes(), accumulation_type(problem)) : like;
  };
  Gradients sums{zeros(gradients.query), zeros(gradients.key), zeros(gradients.value),
                 zeros(gradients.bias)};
  if (gradients.sinks.defined()) sums.sinks = sink_grads_without_keys(problem, backward);
  for_each_block(problem, [&](const Block& block, const Region& region) {
    const Results grads{region.rows_of(backward.grad_output),
                        region.rows_of(backward.grad_logsumexp)};
    const Gradients part = differentiate_densely(problem, block, grads, gradients);
    if (part.query.defined()) region.rows_of(sums.query).copy_(part.query);
    if (part.key.defined()) region.keys_of(sums.key).add_(part.key);
    if (part.value.defined()) region.keys_of(sums.value).add_(part.value);
    if (part.sinks.defined()) region.rows_of(sums.sinks).copy_(part.sinks);
    if (part.bias.defined()) {
      const at::Tensor place = region.scores_of(sums.bias);
      place.add_(part.bias.sum_to_size(place.sizes()));
    }
  });
  if (sums.sinks.defined()) sums.sinks = sums.sinks.sum(2).sum(0);
  copy_wanted(sums, gradients);
}

}  // namespace sdpa_rocm
