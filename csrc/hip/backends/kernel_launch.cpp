#include "kernel_launch.h"

#include <ATen/ops/empty.h>

#include <limits>

#include "problem/per_batch.h"
#include "runtime/devices.h"

namespace sdpa_rocm {
namespace {

// Far below HIP's 2^32 threads per grid, and a bound on the scratch memory of a launch.
constexpr int64_t kWorkgroupsPerLaunch = 1 << 20;

at::Tensor readable_per_batch(const at::Tensor& tensor, c10::Device device) {
  if (!tensor.defined()) return tensor;
  const bool in_place = tensor.device() == device &&
                        (tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong) &&
                        used_stride(tensor, 0) <= std::numeric_limits<int32_t>::max() / 2;
  return in_place ? tensor : as_int64(tensor, device).contiguous();
}

}  // namespace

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
                     static_cast<int32_t>(problem.queries), static_cast<int32_t>(problem.keys)};
}

void* KernelLaunch::pointer(const char* name, const at::Tensor& tensor, bool is_written) {
  return const_cast<void*>(tensors_.emplace_back(launch_tensor(name, tensor, is_written)).data);
}

KernelArguments::Rows KernelLaunch::rows(const char* name, const at::Tensor& tensor,
                                         bool is_written) {
  return {pointer(name, tensor, is_written), used_stride(tensor, 0), used_stride(tensor, 1),
          static_cast<int32_t>(row_stride(tensor))};
}

KernelArguments::PerBatch KernelLaunch::per_batch(const char* name, const at::Tensor& given) {
  if (!given.defined()) return {};
  const at::Tensor& tensor =
      owned_.emplace_back(readable_per_batch(given, problem_.query.device()));
  const auto words = static_cast<int32_t>(tensor.element_size() / sizeof(int32_t));
  return {pointer(name, tensor), static_cast<int32_t>(used_stride(tensor, 0)) * words, words};
}

void KernelLaunch::run(const Plan& plan, int64_t workgroups) {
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
                        .tensors = tensors_});
}

void KernelLaunch::run_on_tiles(const Plan& plan) {
  const int64_t tiles = (problem_.queries + plan.shape.tile_rows - 1) / plan.shape.tile_rows;
  const int64_t pairs = problem_.batch * problem_.heads;
  const int64_t pairs_per_launch = std::clamp<int64_t>(kWorkgroupsPerLaunch / tiles, 1, pairs);
  if (plan.shape.scratch_bytes > 0) {
    owned_.push_back(at::empty({pairs_per_launch * tiles * plan.shape.scratch_bytes},
                               problem_.query.options().dtype(at::kByte)));
    arguments.global_scratch = pointer("the workspace", owned_.back(), true);
  }
  for (int64_t first = 0; first < pairs; first += pairs_per_launch) {
    const int64_t count = std::min(pairs_per_launch, pairs - first);
    arguments.work = {first / problem_.heads, static_cast<int32_t>(first % problem_.heads),
                      static_cast<int32_t>(count)};
    run(plan, count * tiles);
  }
}

}  // namespace sdpa_rocm
