// For kernels that view or copy their arguments before the call is validated.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace sdpa_rocm {

// `check_memory` for each tensor of the schema.
void check_memory_of_arguments(const c10::OperatorHandle& op, const torch::jit::Stack& stack);

}  // namespace sdpa_rocm
