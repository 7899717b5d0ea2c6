// The environment variables that the dispatcher reads on each call.
#pragma once

#include <string>

namespace sdpa_rocm {

enum Setting { kBackendSetting, kCheckLengthsSetting, kLogSetting, kAsmDirectorySetting };

// Empty if it is unset.
const std::string& value_of(Setting setting);
bool is_on(Setting setting);

}  // namespace sdpa_rocm
