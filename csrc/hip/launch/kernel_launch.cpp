#include "kernel_launch.h"

#include <ATen/ops/empty.h>

#include <bit>

namespace sdpa_rocm {
KernelLaunch::KernelLaunch(const Problem& problem)
    : LaunchArguments(*problem.gpu, problem.query.device()), problem_(problem) {
  const Seqlens &keys = problem.keys, &queries = problem.queries;
  const auto& [left, right, bottom_right] = problem.band;
  arguments.batch = {
      .keys = {per_batch("key_lengths", keys.lengths), per_batch("key_starts", keys.starts),
               pointer("cu_seqlens_k", keys.offsets), i32(keys.longest)},
      .queries = {per_batch("query_lengths", queries.lengths),
                  per_batch("query_starts", queries.starts),
                  pointer("cu_seqlens_q", queries.offsets), i32(queries.longest)},
      .diagonal_offsets = per_batch("diagonal_offsets", problem.diagonal_offsets),
      .band = {left.value_or(0), right.value_or(0), left.has_value(), right.has_value(),
               bottom_right},
      .shape = {i32(problem.heads), i32(problem.heads / problem.key_heads), i32(queries.size),
                i32(keys.size), i32(problem.runs())}};
  arguments.scoring = {static_cast<float>(problem.scale),
                       static_cast<float>(problem.softcap.value_or(0))};
  if (const at::Tensor& bias = problem.bias; bias.defined()) {
    arguments.bias = {pointer("bias", bias), used_stride(bias, 0), used_stride(bias, 1),
                      used_stride(bias, 2), used_stride(bias, 3)};
  }
  if (const at::Tensor& sinks = problem.sinks; sinks.defined()) {
    arguments.sinks = {pointer("sinks", sinks), used_stride(sinks, 0),
                       sinks.scalar_type() == at::kFloat};
  }
  if (const at::Tensor& slopes = problem.alibi_slopes; slopes.defined()) {
    arguments.alibi = {pointer("alibi_slopes", slopes),
                       slopes.dim() == 2 ? used_stride(slopes, 0) : 0, used_stride(slopes, -1)};
  }
  if (problem.dropout_p > 0) {
    arguments.dropout = {pointer("dropout_seed", problem.dropout_seed),
                         i32(problem.dropout_threshold()),
                         static_cast<float>(1 / (1 - problem.dropout_p))};
  }
}

void KernelLaunch::add_inputs() {
  arguments.query = readable_rows("query", problem_.query);
  arguments.key = readable_rows("key", problem_.key);
  // Without values the logsumexp is still wanted; the keys stand in for them.
  arguments.value = problem_.value_dim > 0 ? readable_rows("value", problem_.value) : arguments.key;
}

void KernelLaunch::add_caches() {
  arguments.query = readable_rows("query", problem_.query);
  arguments.key_cache = cache("key", aligned_cache(problem_.key));
  arguments.value_cache =
      problem_.value_dim > 0 ? cache("value", aligned_cache(problem_.value)) : arguments.key_cache;
  if (!problem_.keys.paging) return;
  const auto& [block_table, key_scale, value_scale] = *problem_.keys.paging;
  const auto [data, stride, words] = per_batch("block_table", block_table);
  arguments.block_table = {data, owned_.back().stride(0) * words, stride, words,
                           pool_of(problem_.key)};
  arguments.key_scale = head_scale("key_scale", key_scale);
  arguments.value_scale = head_scale("value_scale", value_scale);
  // A kernel for chunks takes the pages as batch elements.
  const auto as_rows = [](const kernel::Cache& pages, const at::Tensor& given) {
    const int64_t stride = given.size(2) > 1 ? pages.row_stride : given.size(3);
    return kernel::Rows{pages.data, pages.page_stride, pages.head_stride, i32(stride)};
  };
  arguments.key = as_rows(arguments.key_cache, problem_.key);
  arguments.value = as_rows(arguments.value_cache, problem_.value);
}

void KernelLaunch::add_splits(const Plan& decode, int64_t splits) {
  arguments.partials.splits = i32(splits);
  if (splits > 1)
    add_partials(decode, problem_.batch * problem_.heads * problem_.queries.size * splits);
}

void KernelLaunch::add_step(const Plan& decode, const Plan* chunks, const StepLimits& limits) {
  constexpr int64_t kLists = 5;  // as in kernels/common/step.py
  arguments.batch.queries.offsets = workspace("the step", {kLists, problem_.runs() + 1}, at::kInt);
  arguments.step = {per_batch("cu_seqlens_q", problem_.queries.raw_offsets),
                    i32(limits.most_decoded),
                    chunks ? i32(chunks->shape.tile_rows) : 1,
                    i32(decode.shape.tile_rows),
                    i32(limits.decode_tiles),
                    i32(limits.filling),
                    i32(limits.balancing),
                    i32(limits.shortest)};
  if (limits.most_splits() > 0)
    add_partials(decode, limits.most_splits() * problem_.key_heads * decode.shape.tile_rows);
}

void KernelLaunch::add_partials(const Plan& decode, int64_t records) {
  arguments.partials.data =
      workspace("the partial results", {records, decode.spec.tile_width() + 4}, at::kFloat);
}

void KernelLaunch::add_results(const Results& results) {
  arguments.output = rows("output", results.output, true);
  arguments.logsumexp = pointer("logsumexp", results.logsumexp, true);
  arguments.residual.data = pointer("residual", results.residual, true);
}

void KernelLaunch::add_backward(const Backward& backward) {
  arguments.output = readable_rows("output", backward.saved.output);
  arguments.grad_output = readable_rows("grad_output", backward.grad_output);
  arguments.logsumexp =
      pointer("logsumexp", owned_.emplace_back(backward.saved.logsumexp.contiguous()));
  if (const at::Tensor& grad = backward.grad_logsumexp; grad.defined()) {
    arguments.grad_logsumexp = {pointer("grad_logsumexp", grad), grad.stride(0), grad.stride(1),
                                grad.stride(2), true};
  }
  if (const at::Tensor& given = backward.saved.residual; given.defined()) {
    const bool in_place = given.is_contiguous() &&
                          reinterpret_cast<uintptr_t>(given.const_data_ptr()) % kVectorBytes == 0;
    arguments.residual.data =
        pointer("residual",
                in_place ? given : owned_.emplace_back(given.clone(at::MemoryFormat::Contiguous)));
  }
}

void KernelLaunch::add_lse_delta() {
  arguments.lse_delta = workspace(
      "the LSE and delta", {problem_.batch, problem_.heads, 3, problem_.queries.size}, at::kFloat);
}

void KernelLaunch::add_one_pass(const Plan& writer, const at::Tensor& shifts,
                                const at::Tensor& deltas, const at::Tensor& dq_accum) {
  const int64_t count = all_tiles(problem_, writer);
  const int64_t vectors = (count + kVectorBytes - 1) / kVectorBytes;
  arguments.redo_flags = {workspace("the redo flags", {vectors * kVectorBytes}, at::kChar),
                          i32(count)};
  arguments.shifts = row_values("the shifts", shifts, true);
  arguments.deltas = row_values("the deltas", deltas, true);
  arguments.dq_accum = std::bit_cast<kernel::FloatRows>(rows("the accumulator", dq_accum, true));
}

Gradients KernelLaunch::add_gradients(const Gradients& gradients) {
  Gradients written{
      writable(gradients.query), writable(gradients.key), writable(gradients.value), {}};
  arguments.grad_query = rows("grad_query", written.query, true);
  arguments.grad_key = rows("grad_key", written.key, true);
  arguments.grad_value = rows("grad_value", written.value, true);
  if (const at::Tensor& bias = gradients.bias; bias.defined()) {
    arguments.grad_bias = {pointer("grad_bias", bias, true), i32(bias.size(0)), i32(bias.size(1)),
                           i32(bias.size(2)), i32(bias.size(3))};
  }
  if (const at::Tensor& sinks = gradients.sinks; sinks.defined()) {
    written.sinks = sinks.scalar_type() == at::kFloat
                        ? sinks
                        : at::empty(sinks.sizes(), sinks.options().dtype(at::kFloat));
    arguments.grad_sinks = pointer("grad_sinks", written.sinks, true);
  }
  return written;
}

}  // namespace sdpa_rocm
