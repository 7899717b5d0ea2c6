// The part of the CUDA driver that we call, declared here so that building needs no toolkit.
// Enumerations are written as int. tests/native/check_abi.cpp holds this file to cuda.h.
#pragma once

struct CUctx_st;
struct CUfunc_st;
struct CUlaunchConfig_st;
struct CUmod_st;
struct CUstream_st;

#define SDPA_ROCM_CUDA_FUNCTIONS(X)                                \
  X(cuGetErrorName, int(int, const char**))                        \
  X(cuInit, int(unsigned))                                         \
  X(cuDeviceGet, int(int*, int))                                   \
  X(cuDeviceGetAttribute, int(int*, int, int))                     \
  X(cuDevicePrimaryCtxRetain, int(CUctx_st**, int))                \
  X(cuCtxPushCurrent_v2, int(CUctx_st*))                           \
  X(cuCtxPopCurrent_v2, int(CUctx_st**))                           \
  X(cuStreamIsCapturing, int(CUstream_st*, int*))                  \
  X(cuModuleLoadData, int(CUmod_st**, const void*))                \
  X(cuModuleUnload, int(CUmod_st*))                                \
  X(cuModuleGetFunction, int(CUfunc_st**, CUmod_st*, const char*)) \
  X(cuFuncSetAttribute, int(CUfunc_st*, int, int))                 \
  X(cuLaunchKernelEx, int(const CUlaunchConfig_st*, CUfunc_st*, void**, void**))

namespace sdpa_rocm::cuda {

inline constexpr int kSuccess = 0;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;
inline constexpr int kMaxDynamicSharedBytes = 8;
inline constexpr int kProgrammaticStreamSerialization = 6;

struct LaunchAttribute {
  int name;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], threads[3], shared_bytes;
  CUstream_st* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

}  // namespace sdpa_rocm::cuda
