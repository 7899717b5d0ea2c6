// Q, K and V follow the autocast dtype, except that a query follows its paged cache.
// `attention.out` is never cast.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "boxed_checks.h"
#include "signatures.h"

namespace sdpa_rocm {
namespace {

// Converts only the stored elements, so that a broadcast tensor is not expanded in memory.
at::Tensor convert(const at::Tensor& tensor, at::ScalarType type) {
  if (tensor.scalar_type() == type) return tensor;
  at::Tensor stored = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.sym_stride(dim) == 0) stored = stored.slice(dim, 0, 1);
  }
  return stored.is_same(tensor) ? tensor.to(type)
                                : stored.to(type).expand_symint(tensor.sym_sizes());
}

bool is_castable(const at::Tensor& tensor, c10::DeviceType device) {
  return at::autocast::is_eligible(tensor, device) && !c10::isFloat8Type(tensor.scalar_type());
}

// The first three arguments.
void cast_all(c10::IValue* inputs, at::ScalarType type, c10::DeviceType device) {
  for (c10::IValue* input = inputs; input != inputs + 3; ++input) {
    if (is_castable(input->toTensor(), device)) *input = convert(input->toTensor(), type);
  }
}

c10::IValue* checked_arguments(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_memory_of_arguments(op, *stack);
  return stack->data() + (stack->size() - op.schema().arguments().size());
}

template <c10::DeviceType device>
void cast_inputs(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
  c10::IValue* const arguments = checked_arguments(op, stack);
  cast_all(arguments, at::autocast::get_autocast_dtype(device), device);

  // A 16-bit bias that the query no longer matches is exact in fp32.
  if (c10::IValue& bias = arguments[kBiasIndex]; bias.isTensor()) {
    const at::ScalarType bias_type = bias.toTensor().scalar_type();
    if ((bias_type == at::kHalf || bias_type == at::kBFloat16) &&
        bias_type != arguments[0].toTensor().scalar_type()) {
      bias = convert(bias.toTensor(), at::kFloat);
    }
  }
  op.callBoxed(stack);
}

// A cache is a whole pool, too large to copy on each step, so the query and the output are cast.
template <c10::DeviceType device>
void cast_around_caches(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
  c10::IValue* const arguments = checked_arguments(op, stack);
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  const at::ScalarType stored = arguments[1].toTensor().scalar_type();
  // No kernel reads caches of two dtypes.
  const bool follows_caches = is_castable(arguments[1].toTensor(), device) &&
                              arguments[2].toTensor().scalar_type() == stored;
  cast_all(arguments, follows_caches ? stored : type, device);
  op.callBoxed(stack);
  c10::IValue& output = torch::jit::peek(*stack, 0, op.schema().returns().size());
  if (follows_caches) output = output.toTensor().to(type);
}

template <c10::DeviceType device>
torch::CppFunction paged_autocast() {
  return torch::CppFunction::makeFromBoxedFunction<cast_around_caches<device>>();
}

template <c10::DeviceType device>
torch::CppFunction autocast() {
  return torch::CppFunction::makeFromBoxedFunction<cast_inputs<device>>();
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_rocm, AutocastCPU, library) {
  library.impl("attention", autocast<at::kCPU>());
  library.impl("varlen_attention", autocast<at::kCPU>());
  library.impl("paged_attention", paged_autocast<at::kCPU>());
}
TORCH_LIBRARY_IMPL(sdpa_rocm, AutocastCUDA, library) {
  library.impl("attention", autocast<at::kCUDA>());
  library.impl("varlen_attention", autocast<at::kCUDA>());
  library.impl("paged_attention", paged_autocast<at::kCUDA>());
}
TORCH_LIBRARY_IMPL(_sdpa_rocm, AutocastCPU, library) {
  library.impl("explain", autocast<at::kCPU>());
}
TORCH_LIBRARY_IMPL(_sdpa_rocm, AutocastCUDA, library) {
  library.impl("explain", autocast<at::kCUDA>());
}

}  // namespace sdpa_rocm
