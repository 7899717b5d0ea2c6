// What the emulator needs from the process around it.
#pragma once

#include <mutex>

#include "launch.h"

namespace sdpa_rocm::emulator {

// One use of testing.emulate(), which the dispatcher knows as a stream. Streams are never freed,
// since a backward pass may use one long after its block has ended.
struct Stream {
  WaveOrder order;
  bool is_timed = false;
  std::mutex mutex;
  std::vector<LaunchRecord> launches;
};

// These two call Python. A KeyboardInterrupt goes up through the HIP call as a C++ exception.
std::string disassemble(std::string_view image, const std::string& architecture);
void check_interrupt();

}  // namespace sdpa_rocm::emulator
