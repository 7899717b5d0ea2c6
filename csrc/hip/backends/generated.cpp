// Fills in a generated kernel's arguments and launches it.
#include <ATen/ops/empty.h>

#include <limits>
#include <numeric>

#include "backends.h"
#include "forward_arguments.h"
#include "plan.h"
#include "problem/per_batch.h"
#include "runtime/devices.h"

namespace sdpa_rocm {
namespace {

// Keeps offsets within a tile below 2 GiB. kernels/tiles.py promises the compiler the same number.
constexpr int64_t kLargestRowStride = 1 << 21;
// Far below HIP's 2^32 threads per grid, and a bound on the scratch memory of a launch.
constexpr int64_t kWorkgroupsPerLaunch = 1 << 20;

int64_t row_stride(const at::Tensor& tensor) {
  return tensor.size(2) > 1 ? tensor.stride(2) : tensor.size(3);
}

// A kernel is compiled for the alignment that dense rows of its width have.
bool is_addressable(const at::Tensor& tensor) {
  const int64_t alignment = std::gcd(kVectorBytes, tensor.size(3) * tensor.element_size());
  return has_aligned_rows(tensor, alignment) && row_stride(tensor) >= tensor.size(3) &&
         row_stride(tensor) <= kLargestRowStride;
}

at::Tensor readable(const at::Tensor& tensor) {
  if (is_addressable(tensor)) return tensor;
  return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

at::Tensor readable_per_batch(const at::Tensor& tensor, c10::Device device) {
  if (!tensor.defined()) return tensor;
  const bool in_place = tensor.device() == device &&
                        (tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong) &&
                        used_stride(tensor, 0) <= std::numeric_limits<int32_t>::max() / 2;
  return in_place ? tensor : as_int64(tensor, device).contiguous();
}

ForwardArguments::Rows rows_argument(const at::Tensor& tensor) {
  return {tensor.const_data_ptr(), used_stride(tensor, 0), used_stride(tensor, 1),
          static_cast<int32_t>(row_stride(tensor))};
}

ForwardArguments::Bias bias_argument(const at::Tensor& bias) {
  if (!bias.defined()) return {};
  return {bias.const_data_ptr(), used_stride(bias, 0), used_stride(bias, 1), used_stride(bias, 2),
          used_stride(bias, 3)};
}

ForwardArguments::PerBatch per_batch_argument(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto words = static_cast<int32_t>(tensor.element_size() / sizeof(int32_t));
  return {tensor.const_data_ptr(), static_cast<int32_t>(used_stride(tensor, 0)) * words, words};
}

LaunchTensor touched(const char* name, const at::Tensor& tensor, bool is_written = false) {
  if (!tensor.defined()) return {name};
  return {name,         tensor.const_data_ptr(), tensor.element_size(),
          tensor.dim(), tensor.sizes().data(),   tensor.strides().data(),
          is_written};
}

// Launches as many grids as it takes, each over a run of whole heads.
void launch(const Problem& problem, const Plan& plan, ForwardArguments arguments,
            c10::SmallVector<LaunchTensor, 12> tensors) {
  const auto& [tile_rows, threads, shared_bytes, scratch_bytes] = plan.shape;
  const int64_t tiles = (problem.queries + tile_rows - 1) / tile_rows;
  const int64_t pairs = problem.batch * problem.heads;
  const int64_t pairs_per_launch = std::clamp<int64_t>(kWorkgroupsPerLaunch / tiles, 1, pairs);

  at::Tensor scratch;
  if (scratch_bytes > 0) {
    scratch = at::empty({pairs_per_launch * tiles * scratch_bytes},
                        problem.query.options().dtype(at::kByte));
    arguments.global_scratch = scratch.mutable_data_ptr();
    tensors.push_back(touched("the workspace", scratch, true));
  }
  c10::SmallVector<void*, 64> pointers;
  for (const size_t offset : plan.argument_offsets) {
    pointers.push_back(reinterpret_cast<char*>(&arguments) + offset);
  }

  void* stream = current_stream(problem.query.device());
  for (int64_t first = 0; first < pairs; first += pairs_per_launch) {
    const int64_t count = std::min(pairs_per_launch, pairs - first);
    arguments.work = {first / problem.heads, static_cast<int32_t>(first % problem.heads),
                      static_cast<int32_t>(count)};
    problem.gpu->launch({plan.function, static_cast<uint32_t>(count * tiles), threads, shared_bytes,
                         stream, pointers.data(), tensors});
  }
}

}  // namespace

void run_generated(const Problem& problem, const Results& results) {
  const KernelSpec spec = kernel_spec(problem);
  const auto plan = plan_for(*problem.gpu, spec);

  const bool has_values = problem.value_dim > 0;
  const at::Tensor query = readable(problem.query);
  const at::Tensor key = readable(problem.key);
  const at::Tensor value = has_values ? readable(problem.value) : key;
  const at::Tensor output =
      has_values && is_addressable(results.output)
          ? results.output
          : at::empty({problem.batch, problem.heads, problem.queries, spec.value_dim},
                      query.options());
  const at::Tensor logsumexp =
      results.logsumexp.is_contiguous()
          ? results.logsumexp
          : at::empty(results.logsumexp.sizes(), results.logsumexp.options());
  const c10::Device device = query.device();
  const at::Tensor key_lengths = readable_per_batch(problem.key_lengths, device);
  const at::Tensor query_lengths = readable_per_batch(problem.query_lengths, device);
  const at::Tensor key_starts = readable_per_batch(problem.key_starts, device);
  const at::Tensor diagonal_offsets = readable_per_batch(problem.diagonal_offsets, device);

  // A buffer that shares its storage lazily (copy-on-write) gets its own here.
  output.mutable_data_ptr();
  const auto& [left, right, bottom_right] = problem.band;
  launch(problem, *plan,
         {
             .query = rows_argument(query),
             .key = rows_argument(key),
             .value = rows_argument(value),
             .output = rows_argument(output),
             .logsumexp = logsumexp.mutable_data_ptr(),
             .bias = bias_argument(problem.bias),
             .key_lengths = per_batch_argument(key_lengths),
             .query_lengths = per_batch_argument(query_lengths),
             .key_starts = per_batch_argument(key_starts),
             .diagonal_offsets = per_batch_argument(diagonal_offsets),
             .band = {left.value_or(0), right.value_or(0), left.has_value(), right.has_value(),
                      bottom_right},
             .scoring = {static_cast<float>(problem.scale),
                         static_cast<float>(problem.softcap.value_or(0))},
             .shape = {static_cast<int32_t>(problem.heads),
                       static_cast<int32_t>(problem.heads / problem.key_heads),
                       static_cast<int32_t>(problem.queries), static_cast<int32_t>(problem.keys)},
         },
         {touched("query", query), touched("key", key), touched("value", value),
          touched("output", output, true), touched("logsumexp", logsumexp, true),
          touched("bias", problem.bias), touched("key_lengths", key_lengths),
          touched("query_lengths", query_lengths), touched("key_starts", key_starts),
          touched("diagonal_offsets", diagonal_offsets)});

  if (has_values && !output.is_same(results.output)) results.output.copy_(output);
  if (!logsumexp.is_same(results.logsumexp)) results.logsumexp.copy_(logsumexp);
}

}  // namespace sdpa_rocm
