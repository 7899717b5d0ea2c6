#include "devices.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <utility>

namespace sdpa_rocm {
namespace {

thread_local StandIn stand_in;

struct AbsentGpu final : Gpu {
  using Gpu::Gpu;

  [[noreturn]] void refuse() const { TORCH_CHECK(false, "sdpa_rocm: there is no ", architecture); }
  void* load_module(const void*) const override { refuse(); }
  void unload_module(void*) const override { refuse(); }
  void* find_function(void*, const char*, uint32_t) const override { refuse(); }
  void launch(const Launch&) const override { refuse(); }
  bool is_capturing(void*) const override { return false; }
};

void* open_library(const char* name) {
  void* library = dlopen(name, RTLD_NOW);
  TORCH_CHECK(library, "sdpa_rocm: cannot load the GPU runtime: ", dlerror());
  return library;
}

std::unique_ptr<Gpu> open_pytorch_gpu(int index) {
  // Only ROCm builds have c10_hip. Symbols looked up through it come from the very libamdhip64
  // that PyTorch uses, whatever that file is called and however many the machine has.
  if (void* c10_hip = dlopen("libc10_hip.so", RTLD_LAZY | RTLD_NOLOAD)) {
    return open_hip_gpu(c10_hip, index);
  }
  return open_cuda_gpu(open_library("libcuda.so.1"), index);
}

// An empty path stands for PyTorch's runtime.
const Gpu& open_once(const std::string& path, int index) {
  static std::mutex mutex;
  // Never destroyed: other threads may still launch while the process exits.
  static auto& gpus = *new std::map<std::pair<std::string, int>, std::unique_ptr<Gpu>>;
  const std::lock_guard lock(mutex);
  auto& gpu = gpus[{path, index}];
  if (!gpu) {
    gpu = path.empty() ? open_pytorch_gpu(index) : open_hip_gpu(open_library(path.c_str()), index);
  }
  return *gpu;
}

}  // namespace

const Gpu* gpu_of(c10::Device device) {
  if (device.is_cpu()) return stand_in.gpu;
  TORCH_CHECK(device.is_cuda(), "sdpa_rocm: tensors must be on the CPU or a GPU, got ", device);
  return &open_once({}, device.index());
}

void* current_stream(c10::Device device) {
  if (device.is_cpu()) return reinterpret_cast<void*>(stand_in.stream);
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
}

const Gpu& open_stand_in(const std::string& path, int index) { return open_once(path, index); }

std::unique_ptr<Gpu> absent_gpu(Vendor vendor, const std::string& architecture, int compute_units) {
  return std::make_unique<AbsentGpu>(vendor, 0, architecture, compute_units);
}

StandIn current_stand_in() { return stand_in; }

StandIn exchange_stand_in(StandIn other) { return std::exchange(stand_in, other); }

}  // namespace sdpa_rocm
