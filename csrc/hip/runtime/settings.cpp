#include "settings.h"

#include <Python.h>
#include <c10/util/Exception.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace sdpa_rocm {
namespace {

constexpr const char* kNames[] = {"SDPA_ROCM_BACKEND", "SDPA_ROCM_CHECK_LENGTHS", "SDPA_ROCM_LOG",
                                  "AITER_ASM_DIR"};

}  // namespace

// A call runs without the GIL, and getenv crashes if another thread adds a variable meanwhile.
// Any change shows in the pointers of `environ`, so only then does this wait for the GIL and read.
const std::string& value_of(Setting setting) {
  thread_local char** array = nullptr;
  thread_local std::vector<char*> entries;
  thread_local std::string values[std::size(kNames)];
  if (array != environ || !std::equal(entries.begin(), entries.end(), array)) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    entries.clear();
    for (char** entry = array = environ; entry; entry = *entry ? entry + 1 : nullptr) {
      entries.push_back(*entry);
    }
    std::ranges::transform(kNames, values, [](const char* name) {
      const char* value = std::getenv(name);
      return value ? value : "";
    });
    PyGILState_Release(gil);
  }
  return values[setting];
}

bool is_on(Setting setting) {
  const std::string& text = value_of(setting);
  TORCH_CHECK(text.empty() || text == "0" || text == "1", "sdpa_rocm: ", kNames[setting],
              " must be 0 or 1, got '", text, "'");
  return text == "1";
}

}  // namespace sdpa_rocm
