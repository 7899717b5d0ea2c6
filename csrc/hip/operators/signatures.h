// PyTorch's dispatcher needs each function's parameters spelled out; this spells them once.
#pragma once

#include "problem/packed.h"
#include "problem/paged.h"

namespace sdpa_rocm {

inline constexpr size_t kBiasIndex = 7;  // The other operators have no 16-bit tensor there.

using Required = const at::Tensor&;
using Optional = const OptionalTensor&;

template <template <typename...> typename Kernel>
using WithPaddedArguments =
    Kernel<Required, Required, Required, Optional, Optional, Optional, Optional, Optional, bool,
           std::optional<std::string_view>, std::optional<int64_t>, std::optional<int64_t>,
           std::optional<double>, std::optional<double>, double, Optional>;

template <template <typename...> typename Kernel>
using WithPackedArguments = Kernel<Required, Required, Required, Required, Required, int64_t,
                                   int64_t, bool, std::optional<int64_t>, std::optional<int64_t>,
                                   std::optional<double>, std::optional<double>, double, Optional>;

template <template <typename...> typename Kernel>
using WithPagedArguments =
    Kernel<Required, Required, Required, Required, Required, Optional, Optional, Optional,
           std::optional<int64_t>, std::optional<double>, std::optional<double>>;

}  // namespace sdpa_rocm
