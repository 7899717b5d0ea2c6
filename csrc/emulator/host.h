// What the emulator needs from the process around it.
#pragma once

#include <memory>

#include "launch.h"

namespace sdpa_rocm::emulator {

// One use of testing.emulate().
struct Session {
  WaveOrder order = WaveOrder::Lockstep;
  std::vector<LaunchRecord> launches;
};

// The calling thread's session; null outside any.
std::shared_ptr<Session>& current_session();

// These two call Python. A KeyboardInterrupt goes up through the HIP call as a C++ exception.
std::string disassemble(std::string_view image, const std::string& architecture);
void check_interrupt();

}  // namespace sdpa_rocm::emulator
