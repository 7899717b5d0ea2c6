// What a stand-in for HIP is told beyond HIP's own calls, so that it can check each access.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sdpa_rocm {

struct LaunchTensor {
  const char* name;
  const void* data;  // null if absent
  int64_t element_bytes;
  int64_t rank;
  const int64_t* sizes;
  const int64_t* strides;  // in elements
  bool is_written;
};

// Exported as sdpa_rocm_declare_tensors. It speaks of the calling thread's next launch.
using DeclareTensors = void(const LaunchTensor* tensors, size_t count);

}  // namespace sdpa_rocm
