#include <c10/util/CallOnce.h>

#include "cuda_api.h"
#include "gpu.h"
#include "symbols.h"

namespace sdpa_rocm {
namespace {

struct CudaApi {
  void* library;
  SDPA_ROCM_CUDA_FUNCTIONS(SDPA_ROCM_BIND_SYMBOL)

  void check(int status, const char* function) const {
    if (status == cuda::kSuccess) return;
    const char* name = nullptr;
    const bool is_known = cuGetErrorName(status, &name) == cuda::kSuccess;
    TORCH_CHECK(false, "sdpa_rocm: ", function, " failed with ",
                is_known ? std::string(name) : std::to_string(status));
  }
};

// A thread that has only allocated from PyTorch's cache has no current context yet.
class CurrentContext {
 public:
  CurrentContext(const CudaApi& api, CUctx_st* context) : api_(api) {
    SDPA_ROCM_CALL(api_, cuCtxPushCurrent_v2, context);
  }
  CurrentContext(const CurrentContext&) = delete;
  ~CurrentContext() {
    CUctx_st* popped = nullptr;
    if (api_.cuCtxPopCurrent_v2(&popped) != cuda::kSuccess) {
      TORCH_WARN("sdpa_rocm: cuCtxPopCurrent could not restore the thread's context");
    }
  }

 private:
  const CudaApi& api_;
};

int attribute_of(const CudaApi& api, int device, int attribute) {
  int value = 0;
  SDPA_ROCM_CALL(api, cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

std::string architecture_of(const CudaApi& api, int device) {
  return c10::str("sm_", attribute_of(api, device, cuda::kComputeCapabilityMajor),
                  attribute_of(api, device, cuda::kComputeCapabilityMinor));
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu(const CudaApi& api, int index, int device)
      : Gpu(Vendor::Nvidia, index, architecture_of(api, device),
            attribute_of(api, device, cuda::kMultiprocessorCount)),
        api_(api),
        device_(device) {}

  void* load_module(const void* image) const override {
    const CurrentContext current(api_, context());
    CUmod_st* module = nullptr;
    SDPA_ROCM_CALL(api_, cuModuleLoadData, &module, image);
    return module;
  }

  void unload_module(void* module) const override {
    const CurrentContext current(api_, context());
    SDPA_ROCM_CALL(api_, cuModuleUnload, static_cast<CUmod_st*>(module));
  }

  void* find_function(void* module, const char* symbol, uint32_t shared_bytes) const override {
    const CurrentContext current(api_, context());
    CUfunc_st* function = nullptr;
    SDPA_ROCM_CALL(api_, cuModuleGetFunction, &function, static_cast<CUmod_st*>(module), symbol);
    SDPA_ROCM_CALL(api_, cuFuncSetAttribute, function, cuda::kMaxDynamicSharedBytes,
                   static_cast<int>(shared_bytes));
    return function;
  }

  void launch(const Launch& launch) const override {
    const CurrentContext current(api_, context());
    cuda::LaunchAttribute early_start{cuda::kProgrammaticStreamSerialization, {1}};
    const cuda::LaunchConfig config{.grid = {launch.grid[0], launch.grid[1], launch.grid[2]},
                                    .threads = {launch.threads, 1, 1},
                                    .shared_bytes = launch.shared_bytes,
                                    .stream = static_cast<CUstream_st*>(launch.stream),
                                    .attributes = &early_start,
                                    .attribute_count = launch.starts_early};
    SDPA_ROCM_CALL(api_, cuLaunchKernelEx, reinterpret_cast<const CUlaunchConfig_st*>(&config),
                   static_cast<CUfunc_st*>(launch.function), launch.arguments, nullptr);
  }

  bool is_capturing(void* stream) const override {
    const CurrentContext current(api_, context());
    int status = cuda::kCaptureStatusNone;
    SDPA_ROCM_CALL(api_, cuStreamIsCapturing, static_cast<CUstream_st*>(stream), &status);
    return status != cuda::kCaptureStatusNone;
  }

 private:
  // PyTorch's own context. Retained on first use, since that creates it on an idle GPU.
  CUctx_st* context() const {
    c10::call_once(retained_,
                   [&] { SDPA_ROCM_CALL(api_, cuDevicePrimaryCtxRetain, &context_, device_); });
    return context_;
  }

  CudaApi api_;
  int device_;
  mutable c10::once_flag retained_;
  mutable CUctx_st* context_ = nullptr;
};

}  // namespace

std::unique_ptr<Gpu> open_cuda_gpu(void* library, int index) {
  const CudaApi api{library};
  int device = 0;
  SDPA_ROCM_CALL(api, cuInit, 0);
  SDPA_ROCM_CALL(api, cuDeviceGet, &device, index);
  return std::make_unique<CudaGpu>(api, index, device);
}

}  // namespace sdpa_rocm
