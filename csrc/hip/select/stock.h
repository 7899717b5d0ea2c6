// Whether PyTorch's own attention kernel is expected to be faster than ours.
#pragma once

#include "choice.h"

namespace sdpa_rocm {

// The one that PyTorch would run. On ROCm, flash and efficient are AOTriton's.
enum class StockKernel { Math, Flash, Efficient, Cudnn };

// Null if ours should run. `backward` is absent if no gradient is wanted.
const char* why_stock_is_faster(const Problem& problem, StockKernel stock, Tier forward,
                                std::optional<Tier> backward);

}  // namespace sdpa_rocm
