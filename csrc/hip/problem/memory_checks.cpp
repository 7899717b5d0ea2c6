#include "memory_checks.h"

#include <ATen/EmptyTensor.h>

#include "python_class.h"

namespace sdpa_rocm {
namespace {

// Autocast and the composite operator also meet tensors that only stand for others.
bool has_own_memory(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kStandIns{Key::Python,           Key::Functionalize,
                                          Key::ZeroTensor,       Key::Batched,
                                          Key::FuncTorchBatched, Key::FuncTorchGradWrapper};
  return !tensor.key_set().has_any(kStandIns) && !tensor.is_meta() && !tensor.is_nested() &&
         tensor.has_storage();
}

// PyTorch allocates a CausalBias by its variant and sizes, and never writes it.
bool is_causal_bias(const at::Tensor& tensor) {
  return has_python_class(tensor, "CausalBias") ||
         (tensor.is_view() && has_python_class(tensor._base(), "CausalBias"));
}

}  // namespace

void check_memory(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), "sdpa_rocm: ", name, " must be a tensor, got None");
  if (!has_own_memory(tensor)) return;
  TORCH_CHECK(!is_causal_bias(tensor), "sdpa_rocm: ", name,
              " must hold its values, got a CausalBias or a tensor made from one. Give the object "
              "itself, as the mask, to torch_sdpa_rocm.attention or "
              "torch_sdpa_rocm.scaled_dot_product_attention.");
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  const size_t held = tensor.storage().nbytes();
  TORCH_CHECK(needed <= held, "sdpa_rocm: the storage of ", name,
              " was freed or shrunk: it must have ", needed, " bytes, got ", held);
}

}  // namespace sdpa_rocm
