// Whether a tensor's elements are in memory. This comes before any view or copy of an argument.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace sdpa_rocm {

// Throws for None, for storage that was freed or shrunk, and for a CausalBias.
void check_memory(const char* name, const at::Tensor& tensor);

// The same, but None passes.
void check_memory_if_given(const char* name, const at::Tensor& tensor);
inline void check_memory_if_given(const char* name, const std::optional<at::Tensor>& tensor) {
  if (tensor) check_memory_if_given(name, *tensor);
}

}  // namespace sdpa_rocm
