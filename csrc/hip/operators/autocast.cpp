// Q, K and V follow the autocast dtype. `attention.out` and fp8 caches are never cast.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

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

template <c10::DeviceType device>
void cast_inputs(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
  const auto arguments = stack->end() - static_cast<ptrdiff_t>(op.schema().arguments().size());
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  for (auto input = arguments; input != arguments + 3; ++input) {
    if (at::autocast::is_eligible(input->toTensor(), device) &&
        !c10::isFloat8Type(input->toTensor().scalar_type())) {
      *input = convert(input->toTensor(), type);
    }
  }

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

template <c10::DeviceType device>
torch::CppFunction autocast() {
  return torch::CppFunction::makeFromBoxedFunction<cast_inputs<device>>();
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_rocm, AutocastCPU, library) {
  library.impl("attention", autocast<at::kCPU>());
  library.impl("varlen_attention", autocast<at::kCPU>());
  library.impl("paged_attention", autocast<at::kCPU>());
}
TORCH_LIBRARY_IMPL(sdpa_rocm, AutocastCUDA, library) {
  library.impl("attention", autocast<at::kCUDA>());
  library.impl("varlen_attention", autocast<at::kCUDA>());
  library.impl("paged_attention", autocast<at::kCUDA>());
}
TORCH_LIBRARY_IMPL(_sdpa_rocm, AutocastCPU, library) {
  library.impl("explain", autocast<at::kCPU>());
}
TORCH_LIBRARY_IMPL(_sdpa_rocm, AutocastCUDA, library) {
  library.impl("explain", autocast<at::kCUDA>());
}

}  // namespace sdpa_rocm
