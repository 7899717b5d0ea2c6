#pragma once

#include "problem/problem.h"

namespace sdpa_rocm {

// For the CPU and reference backends: the same problem with each sequence's pages copied into one
// tensor, in the accumulation type. A page that is out of range is hidden by a bias.
Problem without_pages(Problem problem);

}  // namespace sdpa_rocm
