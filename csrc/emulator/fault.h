#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace sdpa_rocm::emulator {

// Something that the emulated program did, or that the emulator cannot do.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Hex {
  uint64_t value;
};

inline std::ostream& operator<<(std::ostream& stream, Hex number) {
  return stream << "0x" << std::hex << number.value << std::dec;
}

template <typename... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Fault(join(parts...));
}

}  // namespace sdpa_rocm::emulator
