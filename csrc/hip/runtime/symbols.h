// Turns a list of runtime functions into a table that is filled from a loaded library.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <type_traits>

namespace sdpa_rocm {

inline void* find_symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  TORCH_CHECK(address, "sdpa_rocm: the GPU runtime has no function ", name);
  return address;
}

}  // namespace sdpa_rocm

// Declares one member of a struct whose first member is `void* library`.
#define SDPA_ROCM_BIND_SYMBOL(name, signature) \
  std::add_pointer_t<signature> name =         \
      reinterpret_cast<decltype(name)>(find_symbol(library, #name));

// Calls a function of the table `api`, which checks its status.
#define SDPA_ROCM_CALL(api, name, ...) (api).check((api).name(__VA_ARGS__), #name)
