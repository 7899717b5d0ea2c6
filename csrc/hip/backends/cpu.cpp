// Slices the padding away and walks over blocks of rows, so memory is linear in the lengths.
#include <ATen/ops/arange.h>

#include <algorithm>

#include "aten_attention.h"
#include "backends.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kRowsPerBlock = 128;
constexpr int64_t kElementsPerRun = 1 << 21;

struct Sequence {
  int64_t query_length, key_start, key_length, band_low, band_high;

  bool operator==(const Sequence&) const = default;
};

Sequence sequence_at(const Sequences& all, int64_t batch) {
  const auto read = [&](const at::Tensor& values) { return values.accessor<int64_t, 1>()[batch]; };
  return {read(all.query_length), read(all.key_start), read(all.key_length), read(all.band_low),
          read(all.band_high)};
}

// Computes batch elements [first, last), which all have the same sequence.
void attend_run(const Problem& problem, const Results& results, int64_t first, int64_t last,
                const Sequence& sequence) {
  const auto [query_length, key_start, key_length, band_low, band_high] = sequence;
  const auto block = [&](const at::Tensor& tensor, int64_t begin, int64_t end) {
    return tensor.slice(0, first, last).slice(2, begin, end);
  };
  const int64_t first_key = std::max(key_start, band_low);
  const int64_t end_key = std::min(key_length, query_length + band_high);
  if (first_key >= end_key) return;
  const at::ScalarType type = accumulation_type(problem);
  const at::Tensor key = block(problem.key, first_key, end_key).to(type);
  const at::Tensor value = block(problem.value, first_key, end_key).to(type);

  for (int64_t row = 0; row < query_length; row += kRowsPerBlock) {
    const int64_t end_row = std::min(row + kRowsPerBlock, query_length);
    const int64_t begin = std::max(first_key, row + band_low);
    const int64_t end = std::min(end_key, end_row + band_high);
    if (begin >= end) continue;

    at::Tensor hidden;
    if (begin < end_row - 1 + band_low || end - 1 > row + band_high) {
      const at::Tensor distance =
          at::arange(begin, end, at::kLong).sub(at::arange(row, end_row, at::kLong).unsqueeze(1));
      hidden = distance.lt(band_low).logical_or_(distance.gt(band_high));
    }
    at::Tensor bias;
    if (problem.bias.defined()) bias = block(problem.bias, row, end_row).slice(3, begin, end);

    const Results computed =
        attend_densely(problem, block(problem.query, row, end_row).to(type),
                       key.slice(2, begin - first_key, end - first_key),
                       value.slice(2, begin - first_key, end - first_key), bias, hidden);
    block(results.output, row, end_row).copy_(computed.output);
    block(results.logsumexp, row, end_row).copy_(computed.logsumexp);
  }
}

}  // namespace

void run_cpu(const Problem& problem, const Results& results) {
  const Sequences sequences = sequences_of(problem);
  clear(results);

  // Neighbours with equal lengths go together while they are small.
  const int64_t rows = std::min(problem.queries, kRowsPerBlock);
  const int64_t widths = problem.head_dim + problem.value_dim;
  const int64_t elements = problem.heads * (rows * problem.keys + (rows + problem.keys) * widths);
  const int64_t longest_run = kElementsPerRun / elements;
  for (int64_t first = 0, last = 0; first < problem.batch; first = last) {
    const Sequence sequence = sequence_at(sequences, first);
    do {
      ++last;
    } while (last < problem.batch && last - first < longest_run &&
             sequence_at(sequences, last) == sequence);
    attend_run(problem, results, first, last, sequence);
  }
}

}  // namespace sdpa_rocm
