#include "settings.h"

#include <c10/util/Exception.h>

#include <cstdlib>
#include <cstring>

namespace sdpa_rocm {

Setting backend_setting("SDPA_ROCM_BACKEND");
Setting check_lengths_setting("SDPA_ROCM_CHECK_LENGTHS");
Setting log_setting("SDPA_ROCM_LOG");
Setting asm_directory_setting("AITER_ASM_DIR");

Setting::Setting(const char* name) : name(name) { set(std::getenv(name)); }

// The old value is never freed, as with setenv: another thread may be reading it.
void Setting::set(const char* value) { value_ = value ? strdup(value) : ""; }

bool Setting::is_on() const {
  const std::string_view text = value();
  TORCH_CHECK(text.empty() || text == "0" || text == "1", "sdpa_rocm: ", name,
              " must be 0 or 1, got '", text, "'");
  return text == "1";
}

}  // namespace sdpa_rocm
