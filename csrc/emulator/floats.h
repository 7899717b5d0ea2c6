#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <bit>
#include <cmath>
#include <cstdint>

namespace sdpa_rocm::emulator {

using c10::BFloat16;
using c10::Half;

inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

inline uint32_t flushed(uint32_t bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }
inline float flushed(float value) { return float_of(flushed(bits_of(value))); }

// A NaN loses to a number, and -0 to +0.
inline float larger(float a, float b) {
  return std::isnan(b) || a > b || (a == b && !std::signbit(a)) ? a : b;
}

inline uint32_t to_uint32(float value) {
  return value >= 0x1p32f ? UINT32_MAX : value > 0 ? static_cast<uint32_t>(value) : 0;
}

}  // namespace sdpa_rocm::emulator
