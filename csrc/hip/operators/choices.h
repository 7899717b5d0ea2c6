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

Choices current_choices();

// Until the result goes out of scope.
inline auto adopt(const Choices& choices) {
  return c10::make_scope_exit([stand_in = exchange_stand_in(choices.stand_in),
                               backend = exchange_forced_backend(choices.backend)] {
    exchange_stand_in(stand_in);
    exchange_forced_backend(backend);
  });
}

// A compiled graph hands nothing but tensors from forward to backward. So the thread's choices, if
// it has any, are noted under the logsumexp for as long as its storage lives.
void note_choices(const at::Tensor& logsumexp);

// The noted ones, unless this thread forces a backend of its own.
Choices choices_for_backward(const at::Tensor& logsumexp);

}  // namespace sdpa_rocm
