// Whether strided tensors share bytes. Interleaved slices of one buffer do not.
// The answer is exact, except that a layout too tangled to settle quickly counts as overlapping.
#pragma once

#include <ATen/core/TensorBase.h>

namespace sdpa_rocm {

bool overlaps_itself(const at::TensorBase& tensor);
bool overlap(const at::TensorBase& first, const at::TensorBase& second);

}  // namespace sdpa_rocm
