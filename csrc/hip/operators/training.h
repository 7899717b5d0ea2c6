// Which forward calls keep the output's residual for backward (kernels/residual.py).
#pragma once

#include <ATen/core/ivalue.h>

namespace sdpa_rocm {

// Those that a one-pass backward kernel may follow. `arguments` are those of `attention` or of
// `varlen_attention`, not yet validated and maybe symbolic. The answer goes by them alone, since a
// checkpoint's second run must save what its first did.
bool wants_residual(c10::ArrayRef<c10::IValue> arguments);

}  // namespace sdpa_rocm
