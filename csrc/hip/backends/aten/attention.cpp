#include "attention.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <limits>
#include <mutex>

#include "backends/backends.h"
#include "problem/call.h"
#include "problem/per_batch.h"

namespace sdpa_rocm {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// The heads that share a key head are stacked as rows, so K and V are not repeated.
at::Tensor stacked(const Problem& problem, const at::Tensor& per_head) {
  const int64_t rows = problem.heads / problem.key_heads * per_head.size(2);
  return per_head.reshape({per_head.size(0), problem.key_heads, rows, per_head.size(3)});
}

at::Tensor grouped_product(const Problem& problem, const at::Tensor& per_head,
                           const at::Tensor& per_key_head) {
  return stacked(problem, per_head)
      .matmul(per_key_head)
      .reshape({per_head.size(0), problem.heads, per_head.size(2), per_key_head.size(3)});
}

// MKL chooses each function's code on its first call. If several threads make that call at once,
// one may run a variant that is exact to only four digits.
void settle_math_library() {
  for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
    at::full({1}, 1, at::TensorOptions(type)).tanh_().exp_().log_();
  }
}

at::Tensor capped_scores(const Problem& problem, const Block& block) {
  static std::once_flag settled;
  std::call_once(settled, settle_math_library);
  const at::Tensor scores =
      grouped_product(problem, block.query, block.key.mT()).mul_(problem.scale);
  if (problem.softcap) scores.div_(*problem.softcap).tanh_().mul_(*problem.softcap);
  return scores;
}

struct Softmax {
  at::Tensor weights;  // not yet divided by their sum
  at::Tensor row_max, row_sum, sees_nothing;
  at::Tensor sink_weights;
};

// Works in the memory of `scores`.
Softmax masked_softmax(const Problem& problem, const Block& block, const at::Tensor& scores) {
  if (block.bias.defined() && block.bias.scalar_type() == at::kBool) {
    scores.masked_fill_(block.bias.logical_not(), kMinusInfinity);
  } else if (block.bias.defined()) {
    // In fp32 even where the sums are wider: there a bias of -1e9 absorbs the scores.
    const bool is_double = problem.query.scalar_type() == at::kDouble;
    scores.copy_(scores.to(is_double ? at::kDouble : at::kFloat).add_(block.bias));
  }
  if (block.alibi.defined()) scores.add_(block.alibi);
  if (block.hidden.defined()) scores.masked_fill_(block.hidden, kMinusInfinity);
  const at::Tensor row_max = scores.amax(-1, /*keepdim=*/true);
  const at::Tensor sees_nothing = row_max.isneginf();
  if (block.sinks.defined()) row_max.clamp_min_(block.sinks);
  const at::Tensor weights = scores.sub_(row_max.masked_fill_(row_max.isneginf(), 0)).exp_();
  const at::Tensor row_sum = weights.sum(-1, /*keepdim=*/true);
  const at::Tensor sink_weights =
      block.sinks.defined() ? block.sinks.sub(row_max).exp_() : at::Tensor();
  if (block.sinks.defined()) row_sum.add_(sink_weights);
  return {weights, row_max, row_sum, sees_nothing, sink_weights};
}

at::Tensor through_dropout(const Problem& problem, const Block& block, const at::Tensor& values) {
  return block.kept.defined() ? values.mul(block.kept).div_(1 - problem.dropout_p) : values;
}

}  // namespace

Sequences sequences_of(const Problem& problem) {
  const c10::Device device = problem.query.device();
  const auto constant = [&](int64_t value) {
    return at::full({problem.runs()}, value, at::TensorOptions(device).dtype(at::kLong));
  };
  const auto clamped = [&](const at::Tensor& given, int64_t absent, int64_t limit) {
    return given.defined() ? as_int64(given, device).clamp(0, limit) : constant(absent);
  };
  const int64_t queries = problem.queries.size;
  const int64_t keys = problem.keys.size;
  const auto& [left, right, bottom_right] = problem.band;

  const auto origin_and_length = [&](const Seqlens& side) {
    if (!side.is_packed()) {
      const at::Tensor lengths = clamped(side.lengths, side.size, side.size);
      return std::pair{constant(0),
                       problem.is_step() ? at::constant_pad_nd(lengths, {1, 1}) : lengths};
    }
    const at::Tensor offsets =
        (side.offsets.defined() ? side.offsets : partition(side.raw_offsets, side.size, device))
            .to(at::kLong);
    return std::pair{offsets.slice(0, 0, -1), offsets.diff()};
  };
  const auto [query_origin, query_length] = origin_and_length(problem.queries);
  const auto [key_origin, key_length] = origin_and_length(problem.keys);
  // The first run and the last are padding.
  if (problem.queries.is_packed())
    query_length.slice(0, 0, std::nullopt, problem.runs() - 1).zero_();
  at::Tensor diagonal = bottom_right ? key_length.sub(query_length) : constant(0);
  if (problem.diagonal_offsets.defined()) diagonal = as_int64(problem.diagonal_offsets, device);

  // The inner clamps keep the sums within int64, whatever the diagonal is.
  return {
      query_length,
      clamped(problem.keys.starts, 0, keys),
      key_length,
      left ? diagonal.clamp_min(*left - queries).sub(*left).clamp_max(keys) : constant(-queries),
      right ? diagonal.clamp_max(keys - *right).add(*right).clamp_min(-queries) : constant(keys),
      query_origin,
      key_origin,
      diagonal,
  };
}

at::Tensor sinks_of_rows(const Problem& problem) {
  if (!problem.sinks.defined()) return {};
  const Sequences sequences = sequences_of(problem);
  const at::Tensor rows = at::arange(problem.queries.size, sequences.query_length.options());
  const at::Tensor is_live =
      problem.queries.is_packed()
          ? rows.ge(sequences.query_origin[1]).logical_and_(rows.lt(sequences.query_origin[-1]))
          : rows.lt(sequences.query_length.unsqueeze(1));
  return problem.sinks.to(accumulation_type(problem))
      .unsqueeze(1)
      .where(is_live.view({problem.batch, 1, problem.queries.size}), kMinusInfinity);
}

at::Tensor sink_grads_without_keys(const Problem& problem, const Backward& backward) {
  const at::Tensor sinks = sinks_of_rows(problem);
  if (!backward.grad_logsumexp.defined()) return at::zeros(sinks.sizes(), sinks.options());
  return backward.grad_logsumexp.to(sinks.scalar_type()).masked_fill(sinks.isneginf(), 0);
}

at::Tensor alibi_of(const Problem& problem, const at::Tensor& sequences,
                    const at::Tensor& diagonals, const at::Tensor& rows, const at::Tensor& keys) {
  if (!problem.alibi_slopes.defined() || problem.sequences() == 0) return {};
  const at::Tensor all = problem.alibi_slopes.expand({problem.sequences(), problem.heads});
  const at::Tensor heads = at::arange(problem.heads, rows.options()).view({-1, 1, 1});
  const at::Tensor slopes =
      all.take(sequences.clamp(0, problem.sequences() - 1).mul(problem.heads).add(heads));
  // The clamp keeps the sum within int64.
  const at::Tensor distances =
      diagonals.clamp(-INT64_MAX / 2, INT64_MAX / 2).add(rows).sub(keys).abs_();
  return distances.to(accumulation_type(problem)).mul(slopes.neg());
}

at::ScalarType accumulation_type(const Problem& problem) {
  const auto precision = at::globalContext().float32Precision(
      problem.query.is_cpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA,
      at::Float32Op::MATMUL);
  const bool rounds_products =
      precision == at::Float32Precision::TF32 || precision == at::Float32Precision::BF16;
  return rounds_products || problem.query.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

Results attend_densely(const Problem& problem, const Block& block) {
  const auto [weights, row_max, row_sum, sees_nothing, sink_weights] =
      masked_softmax(problem, block, capped_scores(problem, block));
  const at::Tensor total =
      grouped_product(problem, through_dropout(problem, block, weights), block.value);
  return {total.div_(row_sum).masked_fill_(sees_nothing, 0),
          row_sum.log().add_(row_max).squeeze(-1)};
}

Gradients differentiate_densely(const Problem& problem, const Block& block, const Results& grads,
                                const Gradients& wanted) {
  const at::Tensor scores = capped_scores(problem, block);
  const at::Tensor cap_slope =
      problem.softcap ? scores.div(*problem.softcap).square_().neg_().add_(1) : at::Tensor();
  const Softmax softmax = masked_softmax(problem, block, scores);
  // A zero weight does not stop a NaN, so rows without keys are cleared wherever they enter.
  const auto cleared = [&](const at::Tensor& rows) {
    return rows.masked_fill(softmax.sees_nothing, 0);
  };
  const auto summed_over_rows = [&](const at::Tensor& per_score, const at::Tensor& per_row) {
    return stacked(problem, per_score).mT().matmul(stacked(problem, per_row));
  };
  const at::Tensor weights = cleared(softmax.weights.div_(softmax.row_sum));
  const at::Tensor grad_output = cleared(grads.output.to(weights.scalar_type()));

  Gradients gradients;
  if (wanted.value.defined())
    gradients.value = summed_over_rows(through_dropout(problem, block, weights), grad_output);
  if (!wanted.query.defined() && !wanted.key.defined() && !wanted.bias.defined() &&
      !wanted.sinks.defined())
    return gradients;

  const at::Tensor weight_grads =
      through_dropout(problem, block, grouped_product(problem, grad_output, block.value.mT()));
  const at::Tensor delta = weights.mul(weight_grads).sum(-1, /*keepdim=*/true);
  if (grads.logsumexp.defined()) delta.sub_(cleared(grads.logsumexp.unsqueeze(-1)));
  if (wanted.sinks.defined()) {
    // Without keys, a row's logsumexp is its sink.
    const at::Tensor direct =
        grads.logsumexp.defined() ? grads.logsumexp.unsqueeze(-1) : at::zeros({}, delta.options());
    const at::Tensor shares = softmax.sink_weights.div(softmax.row_sum).mul_(delta).neg_();
    gradients.sinks = direct.where(softmax.sees_nothing, shares)
                          .masked_fill_(block.sinks.isneginf(), 0)
                          .squeeze(-1);
  }
  at::Tensor score_grads = weight_grads.sub_(delta).mul_(weights);
  if (wanted.bias.defined()) gradients.bias = score_grads;
  if (problem.softcap) score_grads = cleared(score_grads.mul(cap_slope));
  if (wanted.query.defined())
    gradients.query = grouped_product(problem, score_grads, block.key).mul_(problem.scale);
  if (wanted.key.defined())
    gradients.key = summed_over_rows(score_grads, cleared(block.query)).mul_(problem.scale);
  return gradients;
}

void clear(const Problem& problem, const Results& results) {
  results.output.zero_();
  results.logsumexp.fill_(kMinusInfinity);
  if (problem.sinks.defined()) results.logsumexp.copy_(sinks_of_rows(problem));
}

}  // namespace sdpa_rocm
