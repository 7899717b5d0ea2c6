// From PyTorch's devices to GPUs. A Gpu, once opened, lives as long as the process.
#pragma once

#include <c10/core/Device.h>

#include "gpu.h"

namespace sdpa_rocm {

// The GPU that holds tensors of this device; null for CPU memory.
const Gpu* gpu_of(c10::Device device);

void* current_stream(c10::Device device);

// A GPU of the library at `path`, which implements HIP's calls on CPU memory.
const Gpu& open_stand_in(const std::string& path, int index);

// A GPU that is not there. The selector can be asked about it, and nothing can run on it.
std::unique_ptr<Gpu> absent_gpu(Vendor vendor, const std::string& architecture, int compute_units);

struct StandIn {
  const Gpu* gpu = nullptr;
  uintptr_t stream = 0;
};

// While it has a GPU, this thread's CPU tensors count as that one's memory.
StandIn current_stand_in();
StandIn exchange_stand_in(StandIn stand_in);

}  // namespace sdpa_rocm
