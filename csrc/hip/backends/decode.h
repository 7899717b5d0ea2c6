#pragma once

#include "decode_schedule.h"
#include "kernel_launch.h"

namespace sdpa_rocm {

// `launch` already has the results.
void run_decode(const Problem& problem, const DecodeSchedule& schedule, KernelLaunch& launch);

}  // namespace sdpa_rocm
