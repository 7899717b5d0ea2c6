// Q, K and V follow the autocast dtype, except that a query follows its paged cache.
// The `.out` forms are never cast.
#include <ATen/autocast_mode.h>

#include "registration.h"
#include "stored_part.h"

namespace sdpa_rocm {
namespace {

// Converts only the stored elements, so that a broadcast tensor is not expanded in memory.
at::Tensor convert(const at::Tensor& tensor, at::ScalarType type) {
  if (tensor.scalar_type() == type) return tensor;
  const at::Tensor stored = stored_part(tensor);
  return stored.is_same(tensor) ? tensor.to(type)
                                : stored.to(type).expand_symint(tensor.sym_sizes());
}

bool is_castable(const at::Tensor& tensor, c10::DeviceType device) {
  return at::autocast::is_eligible(tensor, device) && !c10::isFloat8Type(tensor.scalar_type());
}

template <c10::DeviceType device>
void cast_inputs(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
  Call call(op.schema(), *stack);
  call.check_memory();
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  // A cache is a whole pool, too large to copy on each step, so the query and the output are cast.
  // No kernel reads caches of two dtypes.
  const at::ScalarType stored = call.input(1).scalar_type();
  const bool follows_caches = call.op() == &kPaged && is_castable(call.input(1), device) &&
                              call.input(2).scalar_type() == stored;
  for (c10::IValue& input : call.arguments.first(3)) {
    if (!is_castable(input.toTensor(), device)) continue;
    input = convert(input.toTensor(), follows_caches ? stored : type);
  }

  // A 16-bit bias or sink that the query no longer matches is exact in fp32.
  for (const Name name : {Name("bias"), Name("sinks")}) {
    const at::Tensor& given = call.tensor(name);
    if (given.defined() &&
        (given.scalar_type() == at::kHalf || given.scalar_type() == at::kBFloat16) &&
        given.scalar_type() != call.input(0).scalar_type()) {
      call.set(name, convert(given, at::kFloat));
    }
  }
  op.callBoxed(stack);
  c10::IValue& output = torch::jit::peek(*stack, 0, op.schema().returns().size());
  if (follows_caches && output.isTensor()) output = output.toTensor().to(type);
}

void implement_autocast(torch::Library& library, OperatorNames operators) {
  implement<cast_inputs<at::kCPU>>(library, operators, {Key::AutocastCPU});
  implement<cast_inputs<at::kCUDA>>(library, operators, {Key::AutocastCUDA});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_rocm, library) {
  implement_autocast(library, {"attention", "varlen_attention", "paged_attention"});
}
TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) { implement_autocast(library, kExplainingOperators); }

}  // namespace sdpa_rocm
