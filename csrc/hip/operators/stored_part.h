#pragma once

#include <ATen/core/Tensor.h>

namespace sdpa_rocm {

// Without the repeats of a broadcast. The tensor itself if it has none.
inline at::Tensor stored_part(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.sym_stride(dim) == 0) tensor = tensor.slice(dim, 0, 1);
  }
  return tensor;
}

}  // namespace sdpa_rocm
