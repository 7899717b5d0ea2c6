// Whether a problem takes the decode kernels, and how they divide it. Launches nothing.
#pragma once

#include "kernel_spec.h"

namespace sdpa_rocm {

struct DecodeSchedule {
  KernelSpec spec;
  int64_t tiles;     // of the stacked rows of one key head
  int64_t segments;  // into which the kernel divides each sequence's visible keys

  KernelSpec join_spec() const;  // It runs only if there are several segments.
};

// It goes by shapes and the chip alone, so a captured graph stays right as the lengths change.
std::optional<DecodeSchedule> schedule_decode(const Problem& problem);

}  // namespace sdpa_rocm
