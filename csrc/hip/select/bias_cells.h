// The sizes of a bias as the tuned kernels read it (kernels/common/bias_cells.py).
#pragma once

#include <bit>

#include "kernel_spec.h"

namespace sdpa_rocm {

struct BiasCells {
  static constexpr int64_t kSide = 64, kGranules = 64, kEighths = 8;

  BiasCells(const Problem& problem, bool is_over_keys) {
    const at::Tensor& bias = problem.bias;
    const auto extent = [&](int64_t dim) {
      return used_stride(bias, dim) == 0 ? 1 : bias.size(dim);
    };
    const int64_t across = extent(is_over_keys ? 2 : 3);
    batch = extent(0);
    heads = extent(1);
    runs = (extent(is_over_keys ? 3 : 2) + kSide - 1) / kSide;
    steps = (across + kSide - 1) / kSide;
    // One granule holds every position of a dimension that is broadcast.
    const int64_t of_longest_tile = problem.gpu->vendor == Vendor::Amd ? 1 : 2;
    const uint64_t steps_of_granule =
        std::max((steps + kGranules - 1) / kGranules, of_longest_tile);
    shift = across == 1 ? 30 : std::countr_zero(std::bit_ceil(steps_of_granule) * kSide);
    const int64_t bits = bias.scalar_type() == at::kBool ? 1 : 8 * bias.element_size();
    bytes = all_runs() * steps * (kSide * kSide / 8) * bits;
  }

  int64_t all_runs() const { return batch * heads * runs; }

  int64_t batch, heads, runs, steps, shift, bytes;
};

}  // namespace sdpa_rocm
