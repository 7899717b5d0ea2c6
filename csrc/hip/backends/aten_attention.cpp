#include "aten_attention.h"

#include <ATen/Context.h>
#include <ATen/ops/full.h>

#include <limits>

#include "problem/per_batch.h"

namespace sdpa_rocm {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

}  // namespace

Sequences sequences_of(const Problem& problem) {
  const c10::Device device = problem.query.device();
  const auto constant = [&](int64_t value) {
    return at::full({problem.batch}, value, at::TensorOptions(device).dtype(at::kLong));
  };
  const auto clamped = [&](const at::Tensor& given, int64_t absent, int64_t limit) {
    return given.defined() ? as_int64(given, device).clamp(0, limit) : constant(absent);
  };
  const int64_t queries = problem.queries;
  const int64_t keys = problem.keys;
  const auto& [left, right, bottom_right] = problem.band;

  const at::Tensor query_length = clamped(problem.query_lengths, queries, queries);
  const at::Tensor key_length = clamped(problem.key_lengths, keys, keys);
  at::Tensor diagonal = bottom_right ? key_length.sub(query_length) : constant(0);
  if (problem.diagonal_offsets.defined()) diagonal = as_int64(problem.diagonal_offsets, device);

  // The inner clamps keep the sums within int64, whatever the diagonal is.
  return {
      query_length,
      clamped(problem.key_starts, 0, keys),
      key_length,
      left ? diagonal.clamp_min(*left - queries).sub(*left).clamp_max(keys) : constant(-queries),
      right ? diagonal.clamp_max(keys - *right).add(*right).clamp_min(-queries) : constant(keys),
  };
}

at::ScalarType accumulation_type(const Problem& problem) {
  const auto precision = at::globalContext().float32Precision(
      problem.query.is_cpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA,
      at::Float32Op::MATMUL);
  const bool rounds_products =
      precision == at::Float32Precision::TF32 || precision == at::Float32Precision::BF16;
  return rounds_products || problem.query.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

Results attend_densely(const Problem& problem, const at::Tensor& query, const at::Tensor& key,
                       const at::Tensor& value, const at::Tensor& bias, const at::Tensor& hidden) {
  const int64_t batch = query.size(0);
  const int64_t rows = query.size(2);
  // The heads that share a key head are stacked as rows, so K and V are not repeated.
  const auto grouped_product = [&](const at::Tensor& per_head, const at::Tensor& per_key_head) {
    const int64_t stacked_rows = problem.heads / problem.key_heads * rows;
    return per_head.reshape({batch, problem.key_heads, stacked_rows, per_head.size(3)})
        .matmul(per_key_head)
        .reshape({batch, problem.heads, rows, per_key_head.size(3)});
  };

  const at::Tensor scores = grouped_product(query, key.mT()).mul_(problem.scale);
  if (problem.softcap) scores.div_(*problem.softcap).tanh_().mul_(*problem.softcap);
  if (bias.defined() && bias.scalar_type() == at::kBool) {
    scores.masked_fill_(bias.logical_not(), kMinusInfinity);
  } else if (bias.defined()) {
    scores.add_(bias);
  }
  if (hidden.defined()) scores.masked_fill_(hidden, kMinusInfinity);

  const at::Tensor row_max = scores.amax(-1, /*keepdim=*/true);
  const at::Tensor sees_nothing = row_max.isneginf();
  const at::Tensor weights = scores.sub_(row_max.masked_fill_(sees_nothing, 0)).exp_();
  const at::Tensor row_sum = weights.sum(-1, /*keepdim=*/true);
  return {grouped_product(weights, value).div_(row_sum).masked_fill_(sees_nothing, 0),
          row_sum.log().add_(row_max).squeeze(-1)};
}

void clear(const Results& results) {
  results.output.zero_();
  results.logsumexp.fill_(kMinusInfinity);
}

}  // namespace sdpa_rocm
