// Whether a tensor's elements are in memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace sdpa_rocm {

// Throws for None, for storage that was freed or shrunk, and for a CausalBias.
void check_memory(const char* name, const at::Tensor& tensor);

}  // namespace sdpa_rocm
