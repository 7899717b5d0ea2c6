// HIP's functions, as its real header declares them, forwarded to support/mock_hip.py.
#include <hip/hip_runtime_api.h>

#include <cstdint>
#include <cstring>

namespace {

using Handler = int (*)(const char* function, const uint64_t* arguments, int count);
Handler handler = nullptr;

template <typename... Arguments>
hipError_t forward(const char* function, Arguments... arguments) {
  const uint64_t words[] = {(uint64_t)arguments..., 0};
  return static_cast<hipError_t>(handler(function, words, sizeof...(arguments)));
}

}  // namespace

extern "C" void set_handler(Handler function) { handler = function; }
extern "C" void sdpa_rocm_declare_tensors(const void* tensors, size_t count) {
  forward(__func__, tensors, count);
}

const char* hipGetErrorName(hipError_t error) {
  return error == hipErrorInvalidValue ? "hipErrorInvalidValue" : "hipErrorUnknown";
}
const char* hipGetErrorString(hipError_t) { return "as the mock was told to"; }
hipError_t hipGetLastError() { return forward(__func__); }
hipError_t hipGetDevice(int* device) { return forward(__func__, device); }
hipError_t hipSetDevice(int device) { return forward(__func__, device); }
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
  std::memset(properties, 'x', sizeof(*properties));
  return forward(__func__, properties->gcnArchName, properties->name,
                 &properties->multiProcessorCount, device);
}
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  if (attribute != hipDeviceAttributeNumberOfXccs) return hipErrorInvalidValue;
  return forward(__func__, value, device);
}
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return forward(__func__, stream, status);
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return forward(__func__, mode);
}
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return forward(__func__, module, image);
}
hipError_t hipModuleUnload(hipModule_t module) { return forward(__func__, module); }
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return forward(__func__, function, module, name);
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t,
                                 void** parameters, void** extra) {
  return forward(__func__, function, grid_x, grid_y, grid_z, block_x, block_y * block_z,
                 shared_bytes, parameters, extra);
}
