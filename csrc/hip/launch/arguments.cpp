#include "arguments.h"

#include <ATen/ops/empty.h>

#include <bit>
#include <limits>
#include <numeric>

#include "problem/per_batch.h"
#include "runtime/devices.h"

namespace sdpa_rocm {
namespace {

// A kernel is compiled for the alignment that dense rows of its width have.
bool is_aligned(const at::Tensor& tensor) {
  return has_aligned_rows(tensor, std::gcd(kVectorBytes, tensor.size(3) * tensor.element_size()));
}

bool is_addressable(const at::Tensor& tensor) {
  return is_aligned(tensor) && has_near_rows(tensor);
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

at::Tensor aligned_cache(const at::Tensor& cache) {
  return !cache.defined() || is_aligned(cache) ? cache : cache.clone(at::MemoryFormat::Contiguous);
}

kernel::Pool pool_of(const at::Tensor& cache) {
  // A larger page has no place in a table.
  const uint64_t size = std::min<int64_t>(cache.size(2), 1 << 30);
  const int shift = std::bit_width(size - 1);
  return {i32(cache.size(0)), i32(size), i32(((uint64_t{1} << (31 + shift)) + size - 1) / size),
          shift};
}

kernel::Rows LaunchArguments::readable_rows(const char* name, const at::Tensor& tensor) {
  return rows(
      name, owned_.emplace_back(is_addressable(tensor) ? tensor : writable(tensor).copy_(tensor)));
}

kernel::Cache LaunchArguments::cache(const char* name, at::Tensor aligned, bool is_written) {
  const at::Tensor& tensor = owned_.emplace_back(std::move(aligned));
  return {pointer(name, tensor, is_written), used_stride(tensor, 0), used_stride(tensor, 1),
          used_stride(tensor, 2)};
}

kernel::HeadScale LaunchArguments::head_scale(const char* name, const at::Tensor& scale) {
  if (!scale.defined()) return {};
  return {pointer(name, scale), scale.numel() > 1 ? scale.stride(0) : 0, true};
}

kernel::RowValues LaunchArguments::row_values(const char* name, const at::Tensor& tensor,
                                              bool is_written) {
  return {pointer(name, tensor, is_written), tensor.stride(0), tensor.stride(1)};
}

const void* LaunchArguments::pointer(const char* name, const at::Tensor& tensor, bool is_written) {
  if (!tensor.defined()) return nullptr;
  return tensors_.emplace_back(launch_tensor(name, tensor, is_written)).data;
}

const void* LaunchArguments::workspace(const char* name, at::IntArrayRef sizes,
                                       at::ScalarType type) {
  return pointer(name, owned_.emplace_back(at::empty(sizes, at::device(device_).dtype(type))),
                 true);
}

kernel::Rows LaunchArguments::rows(const char* name, const at::Tensor& tensor, bool is_written) {
  if (!tensor.defined()) return {};
  return {pointer(name, tensor, is_written), used_stride(tensor, 0), used_stride(tensor, 1),
          i32(row_stride(tensor))};
}

kernel::PerBatch LaunchArguments::per_batch(const char* name, const at::Tensor& given) {
  if (!given.defined()) return {};
  const at::Tensor& tensor = owned_.emplace_back(readable_per_batch(given, device_));
  const auto words = i32(tensor.element_size() / sizeof(int32_t));
  return {pointer(name, tensor), i32(step_of(tensor)) * words, words};
}

void LaunchArguments::reserve_scratch(const Plan& plan, int64_t workgroups) {
  if (workgroups * plan.shape.scratch_bytes <= scratch_bytes_) return;
  scratch_bytes_ = workgroups * plan.shape.scratch_bytes;
  arguments.global_scratch = workspace("the workspace", {scratch_bytes_}, at::kByte);
}

void LaunchArguments::launch(const Plan& plan, int64_t workgroups) {
  reserve_scratch(plan, workgroups);
  c10::SmallVector<void*, 128> pointers;
  for (const size_t offset : plan.argument_offsets) {
    pointers.push_back(reinterpret_cast<char*>(&arguments) + offset);
  }
  const GridRule rule = plan.kind().grid;
  gpu_.launch({.function = plan.function,
               .grid = {static_cast<uint32_t>(workgroups), 1, 1},
               .threads = plan.shape.threads,
               .shared_bytes = plan.shape.shared_bytes,
               .stream = current_stream(device_),
               .arguments = pointers.data(),
               .tensors = tensors_,
               .starts_early = rule == GridRule::Queue || rule == GridRule::AfterQueue});
}

}  // namespace sdpa_rocm
