// One GPU, as its vendor's runtime presents it. Every method throws if the runtime reports an
// error.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "launch_tensor.h"

namespace sdpa_rocm {

enum class Vendor { Amd, Nvidia };

using Grid = std::array<uint32_t, 3>;  // in workgroups

struct Launch {
  void* function;
  Grid grid;
  uint32_t threads;
  uint32_t shared_bytes;
  void* stream;
  void** arguments;                       // one pointer per kernel parameter
  std::span<std::byte> argument_buffer;   // or all of them laid out, on HIP only
  std::span<const LaunchTensor> tensors;  // all that the kernel may touch
  bool starts_early;  // on Hopper only: the kernel itself waits for the one before it
};

class Gpu {
 public:
  Gpu(Vendor vendor, int index, std::string architecture, int compute_units, int64_t xcds = 0,
      bool is_mi308 = false)
      : vendor(vendor),
        index(index),
        architecture(std::move(architecture)),
        compute_units(compute_units),
        xcds(xcds),
        is_mi308(is_mi308) {}
  virtual ~Gpu() = default;

  // Each of these makes the GPU current for its own duration only.
  virtual void* load_module(const void* image) const = 0;
  virtual void unload_module(void* module) const = 0;
  virtual void* find_function(void* module, const char* symbol, uint32_t shared_bytes) const = 0;
  virtual void launch(const Launch& launch) const = 0;
  virtual bool is_capturing(void* stream) const = 0;

  const Vendor vendor;
  const int index;
  const std::string architecture;  // "gfx942", "sm_90"
  const int compute_units;
  const int64_t xcds;   // they take workgroups in turn: 1 or more on AMD, 0 on NVIDIA
  const bool is_mi308;  // a gfx942 with few compute units
};

// `library` is a dlopen handle through which the runtime's symbols resolve.
std::unique_ptr<Gpu> open_hip_gpu(void* library, int index);
std::unique_ptr<Gpu> open_cuda_gpu(void* library, int index);

}  // namespace sdpa_rocm
