// Lengths, starts and diagonal offsets: one integer per batch element.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "runtime/gpu.h"

namespace sdpa_rocm {

// Values that the host may read must lie in 0..limit, if there is one.
void check_per_batch(const char* name, const at::Tensor& tensor, std::optional<int64_t> limit,
                     int64_t batch, const at::Tensor& query, const Gpu* gpu);

// The same for any count of values. Returns whether the host may read them.
bool check_integers(const char* name, const at::Tensor& tensor, std::optional<int64_t> limit,
                    const at::Tensor& query, const Gpu* gpu);

// The values as an int64 [B], or a table's as [B, N], on `device`, without waiting for a GPU. A
// uint64 saturates.
at::Tensor as_int64(const at::Tensor& tensor, c10::Device device);

}  // namespace sdpa_rocm
