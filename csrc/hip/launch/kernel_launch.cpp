#include "kernel_launch.h"

#include <ATen/ops/empty.h>

#include <bit>
#include <limits>
#include <numeric>

#include "problem/per_batch.h"

namespace sdpa_rocm {
namespace {

// Keeps offsets within a tile below 2 GiB. kernels/common/tiles.py promises the compiler the same
// number.
constexpr int64_t kLargestRowStride = 1 << 21;

// A kernel is compiled for the alignment that dense rows of its width have.
bool is_aligned(const at::Tensor& tensor) {
  return has_aligned_rows(tensor, std::gcd(kVectorBytes, tensor.size(3) * tensor.element_size()));
}

bool is_addressable(const at::Tensor& tensor) {
  return is_aligned(tensor) && row_stride(tensor) >= tensor.size(3) &&
         row_stride(tensor) <= kLargestRowStride;
}

// From one batch element's value to the next, or along a row of a block table.
int64_t step_of(const at::Tensor& tensor) { return used_stride(tensor, tensor.dim() == 2 ? 1 : 0); }

at::Tensor readable_per_batch(const at::Tensor& tensor, c10::Device device) {
  if (!tensor.defined()) return tensor;
  const bool in_place = tensor.device() == device &&
                        (tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong) &&
                        step_of(tensor) * (tensor.dim() == 2 ? tensor.size(1) : 1) <=
                            std::numeric_limits<int32_t>::max() / 2;
  return in_place ? tensor : as_int64(tensor, device).contiguous();
}

}  // namespace

at::Tensor writable(const at::Tensor& tensor) {
  return !tensor.defined() || is_addressable(tensor) ? tensor
                                                     : at::empty(tensor.sizes(), tensor.options());
}

LaunchTensor launch_tensor(const char* name, const at::Tensor& tensor, bool is_written) {
  if (!tensor.defined()) return {name};
  // A buffer that shares its storage lazily (copy-on-write) gets its own here.
  const void* data = is_written ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
  return {name,
          data,
          tensor.element_size(),
          tensor.dim(),
          tensor.sizes().data(),
          tensor.strides().data(),
          is_written};
}

Problem with_readable_lengths(Problem problem) {
  for (at::Tensor* tensor : problem.per_batch_tensors()) {
    *tensor = readable_per_batch(*tensor, problem.query.device());
  }
  return problem;
}

KernelLaunch::KernelLaunch(const Problem& problem) : problem_(problem) {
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

void KernelLaunch::add_caches(const Plan& plan, int64_t splits) {
  arguments.query = readable_rows("query", problem_.query);
  arguments.key_cache = readable_cache("key", problem_.key);
  arguments.value_cache =
      problem_.value_dim > 0 ? readable_cache("value", problem_.value) : arguments.key_cache;
  if (problem_.keys.paging) add_paging(*problem_.keys.paging);
  arguments.partials.splits = i32(splits);
  if (splits == 1) return;
  const int64_t rows = problem_.batch * problem_.heads * problem_.queries.size;
  arguments.partials.data =
      workspace("the partial results", {rows, splits, plan.spec.tile_width() + 4}, at::kFloat);
}

void KernelLaunch::add_paging(const Paging& paging) {
  const auto [data, stride, words] = per_batch("block_table", paging.block_table);
  const at::Tensor& table = owned_.back();
  arguments.block_table = {data,
                           table.stride(0) * words,
                           stride,
                           words,
                           i32(problem_.key.size(0)),
                           std::countr_zero(static_cast<uint64_t>(problem_.key.size(2)))};
  const auto head_scale = [&](const char* name, const at::Tensor& scale) {
    if (!scale.defined()) return kernel::HeadScale{};
    return kernel::HeadScale{pointer(name, scale), scale.numel() > 1 ? scale.stride(0) : 0, true};
  };
  arguments.key_scale = head_scale("key_scale", paging.key_scale);
  arguments.value_scale = head_scale("value_scale", paging.value_scale);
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

kernel::Rows KernelLaunch::readable_rows(const char* name, const at::Tensor& tensor) {
  return rows(
      name, is_addressable(tensor) ? tensor : owned_.emplace_back(writable(tensor).copy_(tensor)));
}

kernel::Cache KernelLaunch::readable_cache(const char* name, const at::Tensor& given) {
  const at::Tensor& tensor =
      is_aligned(given) ? given : owned_.emplace_back(given.clone(at::MemoryFormat::Contiguous));
  return {pointer(name, tensor), used_stride(tensor, 0), used_stride(tensor, 1),
          used_stride(tensor, 2)};
}

kernel::RowValues KernelLaunch::row_values(const char* name, const at::Tensor& tensor,
                                           bool is_written) {
  return {pointer(name, tensor, is_written), tensor.stride(0), tensor.stride(1)};
}

const void* KernelLaunch::pointer(const char* name, const at::Tensor& tensor, bool is_written) {
  if (!tensor.defined()) return nullptr;
  return tensors_.emplace_back(launch_tensor(name, tensor, is_written)).data;
}

const void* KernelLaunch::workspace(const char* name, at::IntArrayRef sizes, at::ScalarType type) {
  return pointer(name, owned_.emplace_back(at::empty(sizes, problem_.query.options().dtype(type))),
                 true);
}

kernel::Rows KernelLaunch::rows(const char* name, const at::Tensor& tensor, bool is_written) {
  if (!tensor.defined()) return {};
  return {pointer(name, tensor, is_written), used_stride(tensor, 0), used_stride(tensor, 1),
          i32(row_stride(tensor))};
}

kernel::PerBatch KernelLaunch::per_batch(const char* name, const at::Tensor& given) {
  if (!given.defined()) return {};
  const at::Tensor& tensor =
      owned_.emplace_back(readable_per_batch(given, problem_.query.device()));
  const auto words = i32(tensor.element_size() / sizeof(int32_t));
  return {pointer(name, tensor), i32(step_of(tensor)) * words, words};
}

}  // namespace sdpa_rocm
