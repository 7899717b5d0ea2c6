// The part of HIP that we call, declared here so that building needs no ROCm installation.
// Enumerations are written as int. tests/native/check_abi.cpp holds this file to HIP's headers.
#pragma once

#include <cstddef>

struct hipDeviceProp_tR0600;
struct ihipModule_t;
struct ihipModuleSymbol_t;
struct ihipStream_t;

#define SDPA_ROCM_HIP_FUNCTIONS(X)                                                          \
  X(hipGetErrorName, const char*(int))                                                      \
  X(hipGetErrorString, const char*(int))                                                    \
  X(hipGetLastError, int())                                                                 \
  X(hipGetDevice, int(int*))                                                                \
  X(hipSetDevice, int(int))                                                                 \
  X(hipGetDevicePropertiesR0600, int(hipDeviceProp_tR0600*, int))                           \
  X(hipDeviceGetAttribute, int(int*, int, int))                                             \
  X(hipStreamIsCapturing, int(ihipStream_t*, int*))                                         \
  X(hipModuleLoadData, int(ihipModule_t**, const void*))                                    \
  X(hipModuleUnload, int(ihipModule_t*))                                                    \
  X(hipModuleGetFunction, int(ihipModuleSymbol_t**, ihipModule_t*, const char*))            \
  X(hipModuleLaunchKernel, int(ihipModuleSymbol_t*, unsigned, unsigned, unsigned, unsigned, \
                               unsigned, unsigned, unsigned, ihipStream_t*, void**, void**))

namespace sdpa_rocm::hip {

inline constexpr int kSuccess = 0;
inline constexpr int kInvalidValue = 1;
inline constexpr int kInvalidDevice = 101;
inline constexpr int kInvalidImage = 200;
inline constexpr int kNotFound = 500;
inline constexpr int kLaunchFailure = 719;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kNumberOfXccs = 10018;  // a device attribute since HIP 7.0

// hipThreadExchangeStreamCaptureMode. The emulator, which captures nothing, does not have it.
using ExchangeCaptureMode = int(int*);

// The marks in a launch's `extra`, which passes the arguments as one buffer.
inline constexpr size_t kLaunchBufferPointer = 1;
inline constexpr size_t kLaunchBufferSize = 2;
inline constexpr size_t kLaunchEnd = 3;

// The R0600 suffix freezes this layout.
struct alignas(8) DeviceProperties {
  char name[256];
  std::byte before[132];
  int compute_units;
  std::byte between[768];
  char architecture[256];
  std::byte after[56];
};

}  // namespace sdpa_rocm::hip
