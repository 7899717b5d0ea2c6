#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>

namespace sdpa_rocm::code_object {

// Every read of a file goes through these two, so a damaged one cannot lead outside it.
inline std::string_view slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    throw std::runtime_error("the code object is truncated or damaged");
  }
  return bytes.substr(offset, size);
}

template <typename T>
T read(std::string_view bytes, uint64_t offset) {
  T value;
  std::memcpy(&value, slice(bytes, offset, sizeof(T)).data(), sizeof(T));
  return value;
}

}  // namespace sdpa_rocm::code_object
