// The generated forward kernel's arguments.
#include <ATen/ops/empty.h>

#include <numeric>

#include "backends.h"
#include "kernel_launch.h"

namespace sdpa_rocm {
namespace {

// Keeps offsets within a tile below 2 GiB. kernels/tiles.py promises the compiler the same number.
constexpr int64_t kLargestRowStride = 1 << 21;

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

  KernelLaunch launch(problem);
  KernelArguments& arguments = launch.arguments;
  arguments.query = launch.rows("query", query);
  arguments.key = launch.rows("key", key);
  arguments.value = launch.rows("value", value);
  arguments.output = launch.rows("output", output, true);
  arguments.logsumexp = launch.pointer("logsumexp", logsumexp, true);
  arguments.scoring = {static_cast<float>(problem.scale),
                       static_cast<float>(problem.softcap.value_or(0))};
  if (const at::Tensor& bias = problem.bias; bias.defined()) {
    arguments.bias = {launch.pointer("bias", bias), used_stride(bias, 0), used_stride(bias, 1),
                      used_stride(bias, 2), used_stride(bias, 3)};
  }
  launch.run_on_tiles(*plan);

  if (has_values && !output.is_same(results.output)) results.output.copy_(output);
  if (!logsumexp.is_same(results.logsumexp)) results.logsumexp.copy_(logsumexp);
}

}  // namespace sdpa_rocm
