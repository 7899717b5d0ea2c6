// What `use_backend` and `testing.emulate` have set on a thread. Backward may run on another
// thread, or after they have ended, and still goes by those of its forward.
#pragma once

#include <c10/util/ScopeExit.h>

#include "runtime/devices.h"
#include "selection.h"

namespace sdpa_rocm {

struct Choices {
  StandIn stand_in;
  std::optional<Backend> backend;
};

// Compiled graphs and checkpoints carry no choices to their backward. So each change of a thread's
// is logged, with the number that its next autograd node will get.
void log_choices();

// The thread's own, completed by those under which the autograd node now running was made.
Choices choices_in_force();

// Until the result goes out of scope.
inline auto adopt(const Choices& choices) {
  return c10::make_scope_exit([stand_in = exchange_stand_in(choices.stand_in),
                               backend = exchange_forced_backend(choices.backend)] {
    exchange_stand_in(stand_in);
    exchange_forced_backend(backend);
  });
}

}  // namespace sdpa_rocm
