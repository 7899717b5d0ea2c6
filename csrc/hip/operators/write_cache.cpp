// `write_cache`: its schema and all its kernels.
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "backends/backends.h"
#include "overrides.h"
#include "problem/memory_checks.h"
#include "problem/tensor_checks.h"
#include "registration.h"
#include "select/selector.h"

namespace sdpa_rocm {
namespace {

using torch::jit::Stack;

enum Parameter { kKey, kValue, kKeyCache, kValueCache, kSlots, kKeyScale, kValueScale, kCount };

std::span<c10::IValue> checked_arguments(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = std::span(*stack).last(kCount);
  check_memory(op.schema().arguments(), arguments);
  return arguments;
}

void write_cache(const c10::OperatorHandle& op, Stack* stack) {
  const auto adopted = adopt(overrides_in_force());
  const auto arguments = checked_arguments(op, stack);
  const auto tensor = [&](Parameter index) { return Call::as_tensor(arguments[index]); };
  const CacheWrite write =
      validate_write({tensor(kKey), tensor(kKeyCache), tensor(kKeyScale)},
                     {tensor(kValue), tensor(kValueCache), tensor(kValueScale)}, tensor(kSlots));
  const Choice choice = choose_write(write, forced_backend());
  // First, because it throws for an inference tensor outside inference mode.
  for (const at::Tensor* cache : {&write.key.cache, &write.value.cache}) {
    if (cache->defined()) cache->unsafeGetTensorImpl()->bump_version();
  }
  if (write.key.rows.size(0) * write.key.rows.size(1) > 0 && write.slot_count() > 0) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    choice.kernels.empty() ? write_with_aten(write) : write_with_kernel(write, choice);
  }
  torch::jit::drop(*stack, kCount);
}

void refuse_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  check_no_gradients("write_cache", op.schema().arguments(), std::span(*stack).last(kCount));
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// As a query does, the keys and values take the dtype of their caches, or beside fp8 autocast's.
template <c10::DeviceType device>
void cast_rows(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
  const auto arguments = checked_arguments(op, stack);
  const at::Tensor& cache = arguments[kKeyCache].toTensor();
  const bool follows = at::autocast::is_eligible(cache, device) && cache.element_size() > 1;
  for (c10::IValue& rows : arguments.first(2)) {
    if (!rows.isTensor() || !at::autocast::is_eligible(rows.toTensor(), device)) continue;
    rows = rows.toTensor().to(follows ? cache.scalar_type()
                                      : at::autocast::get_autocast_dtype(device));
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_rocm, library) {
  library.set_python_module("torch_sdpa_rocm._registration.fakes");
  library.def(
      "write_cache(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, "
      "Tensor slots, Tensor? key_scale=None, Tensor? value_scale=None) -> ()",
      {at::Tag::pt2_compliant_tag});
  implement<write_cache>(library, {"write_cache"}, {Key::CPU, Key::CUDA});
  implement<refuse_gradients>(library, {"write_cache"}, {Key::Autograd});
  implement<cast_rows<at::kCPU>>(library, {"write_cache"}, {Key::AutocastCPU});
  implement<cast_rows<at::kCUDA>>(library, {"write_cache"}, {Key::AutocastCUDA});
}

}  // namespace sdpa_rocm
