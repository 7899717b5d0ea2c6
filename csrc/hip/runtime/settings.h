// The environment variables that the dispatcher reads on each call.
//
// They are copies, kept current by the Python module. A call runs without the GIL, and getenv
// crashes if another thread adds a variable meanwhile.
#pragma once

#include <array>
#include <atomic>
#include <string_view>

namespace sdpa_rocm {

class Setting {
 public:
  explicit Setting(const char* name);

  void set(const char* value);  // null if unset
  std::string_view value() const { return value_.load(); }
  bool is_on() const;

  const std::string_view name;

 private:
  std::atomic<const char*> value_;
};

extern Setting backend_setting, check_lengths_setting, log_setting, asm_directory_setting;
inline constexpr std::array kSettings{&backend_setting, &check_lengths_setting, &log_setting,
                                      &asm_directory_setting};

}  // namespace sdpa_rocm
