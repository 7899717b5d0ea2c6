#include "training.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include "backends/kernel_spec.h"
#include "runtime/devices.h"
#include "signatures.h"

namespace sdpa_rocm {
namespace {

constexpr size_t kMaxSeqlenIndex = 5;  // of the queries; that of the keys follows

// A symbolic length counts as long, since a guard would split a compiled graph in two.
bool is_long(const c10::SymInt& length) {
  return length.maybe_as_int().value_or(INT64_MAX) > kLongestShortSequence;
}

bool has_one_pass_kernel(c10::Device device, const c10::SymInt& head_dim) {
  if (device.is_cpu()) return head_dim == 128;  // It may be an emulated chip's memory.
  if (!device.is_cuda() || !at::hasCUDA()) return false;
  const Gpu* gpu = gpu_of(device);
  if (gpu->vendor == Vendor::Amd) return head_dim == 128;
  return gpu->architecture == "sm_90" && (head_dim == 64 || head_dim == 128 || head_dim == 256);
}

}  // namespace

bool wants_residual(c10::ArrayRef<c10::IValue> arguments) {
  const bool is_packed = arguments[kBiasIndex].isBool();
  for (const c10::IValue& input : arguments.slice(0, 3)) {
    if (!input.isTensor() || !input.toTensor().requires_grad() ||
        input.toTensor().dim() != (is_packed ? 3 : 4)) {
      return false;
    }
  }
  const at::Tensor &query = arguments[0].toTensor(), &value = arguments[2].toTensor();
  const auto length = [&](size_t side) {
    return is_packed ? arguments[kMaxSeqlenIndex + side].toSymInt()
                     : arguments[side].toTensor().sym_size(2);
  };
  const c10::IValue &softcap = arguments.end()[-3], &dropout_p = arguments.end()[-2];
  return c10::GradMode::is_enabled() && query.element_size() == 2 &&
         !arguments[kBiasIndex].isTensor() && softcap.isNone() && dropout_p.toDouble() == 0 &&
         is_long(length(0)) && is_long(length(1)) &&
         has_one_pass_kernel(query.device(), query.sym_size(-1)) &&
         value.sym_size(-1) == query.sym_size(-1);
}

}  // namespace sdpa_rocm
