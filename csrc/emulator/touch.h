#pragma once

#include <cstdint>

namespace sdpa_rocm::emulator {

// One lane's part of an access to LDS or global memory.
struct Touch {
  uint64_t address;
  int bytes;
};

}  // namespace sdpa_rocm::emulator
