#include <string_view>

#include "gpu.h"
#include "hip_api.h"
#include "symbols.h"

namespace sdpa_rocm {
namespace {

struct HipApi {
  void* library;
  SDPA_ROCM_HIP_FUNCTIONS(SDPA_ROCM_BIND_SYMBOL)
  hip::ExchangeCaptureMode* exchange_capture_mode = reinterpret_cast<hip::ExchangeCaptureMode*>(
      dlsym(library, "hipThreadExchangeStreamCaptureMode"));
  // Only a stand-in for HIP has this.
  DeclareTensors* declare_tensors =
      reinterpret_cast<DeclareTensors*>(dlsym(library, "sdpa_rocm_declare_tensors"));

  void check(int status, const char* function) const {
    if (status == hip::kSuccess) return;
    hipGetLastError();  // Left set, the error would be blamed on PyTorch's next launch.
    TORCH_CHECK(false, "sdpa_rocm: ", function, " failed with ", hipGetErrorName(status), ": ",
                hipGetErrorString(status));
  }
};

class CurrentDevice {
 public:
  CurrentDevice(const HipApi& api, int index) : api_(api), index_(index) {
    SDPA_ROCM_CALL(api_, hipGetDevice, &previous_);
    if (previous_ != index_) SDPA_ROCM_CALL(api_, hipSetDevice, index_);
  }
  CurrentDevice(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    if (previous_ != index_ && api_.hipSetDevice(previous_) != hip::kSuccess) {
      TORCH_WARN("sdpa_rocm: hipSetDevice could not return to device ", previous_);
    }
  }

 private:
  const HipApi& api_;
  int index_;
  int previous_ = 0;
};

// In any other mode, HIP answers an unload by invalidating the graph captures under way, even
// those of other threads.
class RelaxedCaptureMode {
 public:
  explicit RelaxedCaptureMode(const HipApi& api) : api_(api) {
    api_.check(exchange(), "hipThreadExchangeStreamCaptureMode");
  }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() {
    if (exchange() != hip::kSuccess) {
      TORCH_WARN("sdpa_rocm: hipThreadExchangeStreamCaptureMode could not restore the mode");
    }
  }

 private:
  int exchange() {
    return api_.exchange_capture_mode ? api_.exchange_capture_mode(&mode_) : hip::kSuccess;
  }

  const HipApi& api_;
  int mode_ = hip::kCaptureModeRelaxed;
};

hip::DeviceProperties properties_of(const HipApi& api, int index) {
  hip::DeviceProperties properties{};
  SDPA_ROCM_CALL(api, hipGetDevicePropertiesR0600,
                 reinterpret_cast<hipDeviceProp_tR0600*>(&properties), index);
  return properties;
}

std::string architecture_of(const hip::DeviceProperties& properties) {
  const std::string_view name = properties.architecture;  // "gfx942:sramecc+:xnack-"
  return std::string(name.substr(0, name.find(':')));
}

// A partition has fewer units, and a container may lack the name. A wrong guess costs only speed.
bool looks_like_mi308(const hip::DeviceProperties& properties) {
  const bool is_named = std::string_view(properties.name).find("MI308") != std::string_view::npos;
  return architecture_of(properties) == "gfx942" &&
         (is_named || properties.compute_units == 80 || properties.compute_units == 64);
}

int64_t xcds_of(const HipApi& api, int index, const hip::DeviceProperties& properties) {
  int count = 0;
  const int status = api.hipDeviceGetAttribute(&count, hip::kNumberOfXccs, index);
  if (status != hip::kInvalidValue) {
    api.check(status, "hipDeviceGetAttribute");
    return count;
  }
  // HIP 6 lacks the attribute. Of our chips it drives gfx942, whose partitions are whole XCDs.
  api.hipGetLastError();
  const int units_per_xcd = looks_like_mi308(properties) ? 20 : 38;
  return (properties.compute_units + units_per_xcd - 1) / units_per_xcd;
}

class HipGpu final : public Gpu {
 public:
  HipGpu(const HipApi& api, int index, const hip::DeviceProperties& properties)
      : Gpu(Vendor::Amd, index, architecture_of(properties), properties.compute_units,
            xcds_of(api, index, properties), looks_like_mi308(properties)),
        api_(api) {}

  void* load_module(const void* image) const override {
    const CurrentDevice current(api_, index);
    ihipModule_t* module = nullptr;
    SDPA_ROCM_CALL(api_, hipModuleLoadData, &module, image);
    return module;
  }

  void unload_module(void* module) const override {
    const CurrentDevice current(api_, index);
    const RelaxedCaptureMode relaxed(api_);
    SDPA_ROCM_CALL(api_, hipModuleUnload, static_cast<ihipModule_t*>(module));
  }

  void* find_function(void* module, const char* symbol, uint32_t) const override {
    const CurrentDevice current(api_, index);
    ihipModuleSymbol_t* function = nullptr;
    SDPA_ROCM_CALL(api_, hipModuleGetFunction, &function, static_cast<ihipModule_t*>(module),
                   symbol);
    return function;
  }

  void launch(const Launch& launch) const override {
    const CurrentDevice current(api_, index);
    if (api_.declare_tensors) api_.declare_tensors(launch.tensors.data(), launch.tensors.size());
    size_t size = launch.argument_buffer.size();
    const auto mark = [](size_t value) { return reinterpret_cast<void*>(value); };
    void* extra[] = {mark(hip::kLaunchBufferPointer), launch.argument_buffer.data(),
                     mark(hip::kLaunchBufferSize), &size, mark(hip::kLaunchEnd)};
    SDPA_ROCM_CALL(api_, hipModuleLaunchKernel, static_cast<ihipModuleSymbol_t*>(launch.function),
                   launch.grid[0], launch.grid[1], launch.grid[2], launch.threads, 1, 1,
                   launch.shared_bytes, static_cast<ihipStream_t*>(launch.stream), launch.arguments,
                   launch.arguments ? nullptr : extra);
  }

  bool is_capturing(void* stream) const override {
    const CurrentDevice current(api_, index);
    int status = hip::kCaptureStatusNone;
    SDPA_ROCM_CALL(api_, hipStreamIsCapturing, static_cast<ihipStream_t*>(stream), &status);
    return status != hip::kCaptureStatusNone;
  }

 private:
  HipApi api_;
};

}  // namespace

std::unique_ptr<Gpu> open_hip_gpu(void* library, int index) {
  const HipApi api{library};
  return std::make_unique<HipGpu>(api, index, properties_of(api, index));
}

}  // namespace sdpa_rocm
