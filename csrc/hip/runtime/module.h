#pragma once

#include <c10/util/Exception.h>

#include <utility>
#include <vector>

#include "gpu.h"

namespace sdpa_rocm {

// Owns a code object loaded on one GPU, and unloads it exactly once.
class Module {
 public:
  Module(const Gpu& gpu, std::vector<char> image)
      : gpu_(&gpu), image_(std::move(image)), handle_(gpu.load_module(image_.data())) {}

  Module(Module&& other) noexcept
      : gpu_(other.gpu_),
        image_(std::move(other.image_)),
        handle_(std::exchange(other.handle_, nullptr)) {}

  ~Module() {
    if (!handle_) return;
    try {
      gpu_->unload_module(handle_);
    } catch (const c10::Error& error) {
      TORCH_WARN(error.what_without_backtrace());
    }
  }

  void* function(const std::string& symbol, uint32_t shared_bytes) const {
    return gpu_->find_function(handle_, symbol.c_str(), shared_bytes);
  }

 private:
  const Gpu* gpu_;
  std::vector<char> image_;  // HIP may read it after the load has returned
  void* handle_;
};

}  // namespace sdpa_rocm
