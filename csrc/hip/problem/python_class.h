// The Python class of a tensor, which the dispatcher ignores unless it has `__torch_dispatch__`.
#pragma once

#include <ATen/core/TensorBase.h>

namespace sdpa_rocm {

// Whether that class, or a base of it, has this name. Needs no GIL.
bool has_python_class(const at::TensorBase& tensor, const char* name);

}  // namespace sdpa_rocm
