#pragma once

#include <c10/util/Exception.h>

#include <cstdlib>
#include <string_view>

namespace sdpa_rocm {

// Settings are read at each use, so that a program can change them while it runs.
inline std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

inline bool is_switched_on(const char* name) {
  const std::string_view value = setting(name);
  TORCH_CHECK(value.empty() || value == "0" || value == "1", "sdpa_rocm: ", name,
              " must be 0 or 1, got '", value, "'");
  return value == "1";
}

}  // namespace sdpa_rocm
