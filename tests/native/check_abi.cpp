// Compiles only if our declarations of HIP and the CUDA driver agree with the vendors' headers.
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "runtime/cuda_api.h"
#include "runtime/hip_api.h"

// Our declarations write every enumeration as an int.
template <typename T>
struct Plain {
  using type = T;
};
template <typename T>
  requires(std::is_enum_v<T> && sizeof(T) == sizeof(int))
struct Plain<T> {
  using type = int;
};
template <typename T>
  requires std::is_enum_v<T>
struct Plain<T*> {
  using type = typename Plain<T>::type*;
};
template <typename Result, typename... Parameters>
struct Plain<Result(Parameters...)> {
  using type = typename Plain<Result>::type(typename Plain<Parameters>::type...);
};

#define CHECK_FUNCTION(name, signature) \
  static_assert(std::is_same_v<Plain<decltype(::name)>::type, signature>, #name);

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

namespace ours = sdpa_rocm::hip;
SDPA_ROCM_HIP_FUNCTIONS(CHECK_FUNCTION)
CHECK_FUNCTION(hipThreadExchangeStreamCaptureMode, ours::ExchangeCaptureMode)
static_assert(ours::kSuccess == hipSuccess);
static_assert(ours::kInvalidValue == hipErrorInvalidValue);
static_assert(ours::kInvalidDevice == hipErrorInvalidDevice);
static_assert(ours::kInvalidImage == hipErrorInvalidImage);
static_assert(ours::kNotFound == hipErrorNotFound);
static_assert(ours::kLaunchFailure == hipErrorLaunchFailure);
// HIP defines these as ((void*)0x01) and so on, which no constant expression may evaluate.
#define TEXT(tokens) std::string_view(#tokens)
#define LAST_DIGIT(pointer) (TEXT(pointer)[TEXT(pointer).size() - 2] - '0')
static_assert(ours::kLaunchBufferPointer == LAST_DIGIT(HIP_LAUNCH_PARAM_BUFFER_POINTER));
static_assert(ours::kLaunchBufferSize == LAST_DIGIT(HIP_LAUNCH_PARAM_BUFFER_SIZE));
static_assert(ours::kLaunchEnd == LAST_DIGIT(HIP_LAUNCH_PARAM_END));
static_assert(ours::kCaptureStatusNone == hipStreamCaptureStatusNone);
static_assert(ours::kCaptureModeRelaxed == hipStreamCaptureModeRelaxed);
static_assert(ours::kNumberOfXccs == hipDeviceAttributeNumberOfXccs);
static_assert(sizeof(ours::DeviceProperties) == sizeof(hipDeviceProp_tR0600));
static_assert(alignof(ours::DeviceProperties) == alignof(hipDeviceProp_tR0600));
static_assert(offsetof(ours::DeviceProperties, name) == offsetof(hipDeviceProp_tR0600, name));
static_assert(offsetof(ours::DeviceProperties, compute_units) ==
              offsetof(hipDeviceProp_tR0600, multiProcessorCount));
static_assert(offsetof(ours::DeviceProperties, architecture) ==
              offsetof(hipDeviceProp_tR0600, gcnArchName));
#else
#include <cuda.h>

namespace ours = sdpa_rocm::cuda;
SDPA_ROCM_CUDA_FUNCTIONS(CHECK_FUNCTION)
static_assert(ours::kSuccess == CUDA_SUCCESS);
static_assert(ours::kCaptureStatusNone == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(ours::kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(ours::kComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(ours::kComputeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(ours::kMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(ours::kProgrammaticStreamSerialization ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(sizeof(ours::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(ours::LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(sizeof(ours::LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(ours::LaunchConfig, threads) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(ours::LaunchConfig, shared_bytes) ==
              offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(ours::LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(ours::LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(ours::LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));
#endif
