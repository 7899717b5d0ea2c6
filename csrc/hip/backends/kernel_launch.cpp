#include "kernel_launch.h"

#include <ATen/ops/empty.h>

#include <bit>
#include <limits>
#include <numeric>

#include "aten_dropout.h"
#include "generated_schedule.h"
#include "problem/per_batch.h"
#include "runtime/devices.h"

namespace sdpa_rocm {
namespace {

// Keeps offsets within a tile below 2 GiB. kernels/tiles.py promises the compiler the same number.
constexpr int64_t kLargestRowStride = 1 << 21;

constexpr int64_t kHopperSharedBytes = 227 << 10;  // of one multiprocessor
constexpr int64_t kQueueWords = 32;                // a cache line to itself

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
  const auto& [left, right, bottom_right] = problem.band;
  arguments.key_lengths = per_batch("key_lengths", problem.key_lengths);
  arguments.query_lengths = per_batch("query_lengths", problem.query_lengths);
  arguments.key_starts = per_batch("key_starts", problem.key_starts);
  arguments.diagonal_offsets = per_batch("diagonal_offsets", problem.diagonal_offsets);
  arguments.band = {left.value_or(0), right.value_or(0), left.has_value(), right.has_value(),
                    bottom_right};
  arguments.shape = {static_cast<int32_t>(problem.heads),
                     static_cast<int32_t>(problem.heads / problem.key_heads),
                     static_cast<int32_t>(problem.queries), static_cast<int32_t>(problem.keys),
                     static_cast<int32_t>(problem.sequences())};
  arguments.packing = {problem.packing.has_value(), static_cast<int32_t>(problem.most_queries()),
                       static_cast<int32_t>(problem.most_keys())};
}

void KernelLaunch::add_inputs() {
  arguments.query = readable_rows("query", problem_.query);
  arguments.key = readable_rows("key", problem_.key);
  // Without values the logsumexp is still wanted; the keys stand in for them.
  arguments.value = problem_.value_dim > 0 ? readable_rows("value", problem_.value) : arguments.key;
  add_scoring();
}

void KernelLaunch::add_caches() {
  arguments.query = readable_rows("query", problem_.query);
  arguments.key_cache = readable_cache("key", problem_.key);
  arguments.value_cache =
      problem_.value_dim > 0 ? readable_cache("value", problem_.value) : arguments.key_cache;
  add_scoring();
  if (problem_.paging) add_paging(*problem_.paging);
}

void KernelLaunch::add_paging(const Paging& paging) {
  const auto [data, stride, words] = per_batch("block_table", paging.block_table);
  const at::Tensor& table = owned_.back();
  arguments.block_table = {data,
                           table.stride(0) * words,
                           stride,
                           words,
                           static_cast<int32_t>(problem_.key.size(0)),
                           std::countr_zero(static_cast<uint64_t>(problem_.key.size(2)))};
  const auto head_scale = [&](const char* name, const at::Tensor& scale) {
    if (!scale.defined()) return KernelArguments::HeadScale{};
    return KernelArguments::HeadScale{pointer(name, scale), scale.numel() > 1 ? scale.stride(0) : 0,
                                      true};
  };
  arguments.key_scale = head_scale("key_scale", paging.key_scale);
  arguments.value_scale = head_scale("value_scale", paging.value_scale);
}

void KernelLaunch::add_scoring() {
  arguments.scoring = {static_cast<float>(problem_.scale),
                       static_cast<float>(problem_.softcap.value_or(0))};
  if (const at::Tensor& bias = problem_.bias; bias.defined()) {
    arguments.bias = {pointer("bias", bias), used_stride(bias, 0), used_stride(bias, 1),
                      used_stride(bias, 2), used_stride(bias, 3)};
  }
  if (problem_.dropout_p > 0) {
    arguments.dropout = {pointer("dropout_seed", problem_.dropout_seed),
                         dropout_threshold(problem_),
                         static_cast<float>(1 / (1 - problem_.dropout_p))};
  }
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
    const bool in_place = given.is_contiguous() && has_aligned_rows(given, kVectorBytes);
    arguments.residual.data =
        pointer("residual",
                in_place ? given : owned_.emplace_back(given.clone(at::MemoryFormat::Contiguous)));
  }
}

void KernelLaunch::add_terms() {
  owned_.push_back(at::empty({problem_.batch, problem_.heads, 3, problem_.queries},
                             problem_.query.options().dtype(at::kFloat)));
  arguments.terms = pointer("the row terms", owned_.back(), true);
}

void KernelLaunch::add_one_pass_terms(const Plan& writer, const at::Tensor& shifts,
                                      const at::Tensor& deltas) {
  const int64_t count = problem_.batch * problem_.heads * tiles_per_head(writer, false);
  const int64_t vectors = (count + kVectorBytes - 1) / kVectorBytes;
  owned_.push_back(at::empty({vectors * kVectorBytes}, problem_.query.options().dtype(at::kChar)));
  arguments.grades = {pointer("the grades", owned_.back(), true), static_cast<int32_t>(count)};
  arguments.shifts = row_values("the shifts", shifts, true);
  arguments.deltas = row_values("the deltas", deltas, true);
}

Gradients KernelLaunch::add_gradients(const Gradients& gradients) {
  const Gradients written{
      writable(gradients.query), writable(gradients.key), writable(gradients.value), {}};
  arguments.grad_query = rows("grad_query", written.query, true);
  arguments.grad_key = rows("grad_key", written.key, true);
  arguments.grad_value = rows("grad_value", written.value, true);
  return written;
}

KernelArguments::Rows KernelLaunch::readable_rows(const char* name, const at::Tensor& tensor) {
  return rows(
      name, is_addressable(tensor) ? tensor : owned_.emplace_back(writable(tensor).copy_(tensor)));
}

KernelArguments::Cache KernelLaunch::readable_cache(const char* name, const at::Tensor& given) {
  const at::Tensor& tensor =
      is_aligned(given) ? given : owned_.emplace_back(given.clone(at::MemoryFormat::Contiguous));
  return {pointer(name, tensor), used_stride(tensor, 0), used_stride(tensor, 1),
          used_stride(tensor, 2)};
}

KernelArguments::RowValues KernelLaunch::row_values(const char* name, const at::Tensor& tensor,
                                                    bool is_written) {
  return {pointer(name, tensor, is_written), tensor.stride(0), tensor.stride(1)};
}

void* KernelLaunch::pointer(const char* name, const at::Tensor& tensor, bool is_written) {
  return const_cast<void*>(tensors_.emplace_back(launch_tensor(name, tensor, is_written)).data);
}

KernelArguments::Rows KernelLaunch::rows(const char* name, const at::Tensor& tensor,
                                         bool is_written) {
  if (!tensor.defined()) return {};
  return {pointer(name, tensor, is_written), used_stride(tensor, 0), used_stride(tensor, 1),
          static_cast<int32_t>(row_stride(tensor))};
}

KernelArguments::PerBatch KernelLaunch::per_batch(const char* name, const at::Tensor& given) {
  if (!given.defined()) return {};
  const at::Tensor& tensor =
      owned_.emplace_back(readable_per_batch(given, problem_.query.device()));
  const auto words = static_cast<int32_t>(tensor.element_size() / sizeof(int32_t));
  return {pointer(name, tensor), static_cast<int32_t>(step_of(tensor)) * words, words};
}

void KernelLaunch::order_by_length() {
  const auto spec = ordering_spec(problem_);
  if (!spec) return;
  owned_.push_back(at::empty({problem_.batch}, problem_.query.options().dtype(at::kInt)));
  arguments.work.order = pointer("the order", owned_.back(), true);
  run(*plan_for(*problem_.gpu, *spec), problem_.batch);
}

int32_t* KernelLaunch::add_queue(bool has_order, int64_t counters) {
  const int64_t ranks = has_order ? problem_.batch : 0;
  owned_.push_back(
      at::empty({kQueueWords + ranks + counters}, problem_.query.options().dtype(at::kInt)));
  auto* const words = static_cast<int32_t*>(pointer("the queue", owned_.back(), true));
  arguments.queue.taken = words;
  arguments.work.order = has_order ? words + kQueueWords : nullptr;
  return words + kQueueWords + ranks;
}

void KernelLaunch::set_slice(int64_t first, int64_t pairs, int64_t heads, int64_t per_die) {
  arguments.work = {first / heads,
                    static_cast<int32_t>(first % heads),
                    static_cast<int32_t>(pairs),
                    static_cast<int32_t>(per_die),
                    static_cast<int32_t>(problem_.gpu->xcds),
                    arguments.work.order};
}

void KernelLaunch::reserve_scratch(const Plan& plan, int64_t workgroups) {
  if (workgroups * plan.shape.scratch_bytes > scratch_bytes_) {
    scratch_bytes_ = workgroups * plan.shape.scratch_bytes;
    owned_.push_back(at::empty({scratch_bytes_}, problem_.query.options().dtype(at::kByte)));
    arguments.global_scratch = pointer("the workspace", owned_.back(), true);
  }
}

void KernelLaunch::run(const Plan& plan, int64_t workgroups, bool starts_early) {
  reserve_scratch(plan, workgroups);
  c10::SmallVector<void*, 64> pointers;
  for (const size_t offset : plan.argument_offsets) {
    pointers.push_back(reinterpret_cast<char*>(&arguments) + offset);
  }
  problem_.gpu->launch({.function = plan.function,
                        .grid = {static_cast<uint32_t>(workgroups), 1, 1},
                        .threads = plan.shape.threads,
                        .shared_bytes = plan.shape.shared_bytes,
                        .stream = current_stream(problem_.query.device()),
                        .arguments = pointers.data(),
                        .tensors = tensors_,
                        .starts_early = starts_early});
}

int64_t KernelLaunch::tiles_per_head(const Plan& plan, bool of_keys) const {
  const int64_t extent = of_keys ? problem_.keys : problem_.queries;
  const int64_t rows = plan.shape.tile_rows;
  return problem_.packing ? extent / rows + problem_.sequences() : (extent + rows - 1) / rows;
}

void KernelLaunch::run_on_tiles(const Plan& plan, bool of_keys) {
  const int64_t heads = of_keys ? problem_.key_heads : problem_.heads;
  run_on_heads(plan, heads, tiles_per_head(plan, of_keys), of_keys ? 1 : heads_per_die(problem_));
}

void KernelLaunch::run_over_tiles(const Plan& plan, bool of_keys) {
  const int64_t heads = of_keys ? problem_.key_heads : problem_.heads;
  const int64_t pairs = problem_.batch * heads;
  set_slice(0, pairs, heads);
  run(plan, std::min<int64_t>(problem_.gpu->compute_units, pairs * tiles_per_head(plan, of_keys)));
}

int64_t KernelLaunch::workgroups_for_queue(const Plan& plan, bool of_keys) const {
  const int64_t pairs = problem_.batch * (of_keys ? problem_.key_heads : problem_.heads);
  const int64_t per_unit = kHopperSharedBytes / plan.shape.shared_bytes;
  return std::min(problem_.gpu->compute_units * per_unit, pairs * tiles_per_head(plan, of_keys));
}

void KernelLaunch::run_from_queue(const Plan& plan, bool of_keys) {
  const int64_t heads = of_keys ? problem_.key_heads : problem_.heads;
  set_slice(0, problem_.batch * heads, heads);
  run(plan, workgroups_for_queue(plan, of_keys), /*starts_early=*/true);
}

void KernelLaunch::run_on_heads(const Plan& plan, int64_t heads, int64_t workgroups,
                                int64_t per_die) {
  const int64_t pairs = problem_.batch * heads;
  const int64_t pairs_per_launch = std::clamp<int64_t>(kWorkgroupsPerLaunch / workgroups, 1, pairs);
  for (int64_t first = 0; first < pairs; first += pairs_per_launch) {
    const int64_t count = std::min(pairs_per_launch, pairs - first);
    set_slice(first, count, heads, std::gcd(per_die, count));
    run(plan, count * workgroups);
  }
}

}  // namespace sdpa_rocm
