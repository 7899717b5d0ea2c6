// What `use_backend` and `testing.emulate` have set on a thread. Backward may run on another
// thread, or after they have ended, and still goes by those of its forward.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/ScopeExit.h>

#include "runtime/devices.h"
#include "select/selector.h"

namespace sdpa_rocm {

struct Overrides {
  StandIn stand_in;
  std::optional<Backend> backend;
};

// The thread's backend outranks SDPA_ROCM_BACKEND. The first returns the previous one.
std::optional<Backend> exchange_forced_backend(std::optional<Backend> backend);
std::optional<Backend> forced_backend();

// The selector's question for backward, under what is now forced and set. `wanted` is five bools.
Pass backward_pass(const c10::IValue& wanted, bool has_residual);

// Compiled graphs and checkpoints carry no overrides to their backward. So each change of a
// thread's is logged, with the number that its next autograd node will get.
void log_overrides();

// The thread's own, completed by those under which the autograd node now running was made.
Overrides overrides_in_force();

// Until the result goes out of scope.
inline auto adopt(const Overrides& overrides) {
  return c10::make_scope_exit([stand_in = exchange_stand_in(overrides.stand_in),
                               backend = exchange_forced_backend(overrides.backend)] {
    exchange_stand_in(stand_in);
    exchange_forced_backend(backend);
  });
}

}  // namespace sdpa_rocm
