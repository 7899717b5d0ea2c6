// What is fixed when a generated kernel is compiled. generator/spec.py describes each field.
#pragma once

#include <compare>
#include <string>
#include <string_view>

#include "problem/problem.h"

namespace sdpa_rocm {

// Kernels address global memory in vectors of up to this many bytes.
inline constexpr int64_t kVectorBytes = 16;

// Up to here most of a tile of AITER's kernels, or of a one-pass kernel, would be empty.
inline constexpr int64_t kLongestShortSequence = 128;

// The strings are literals.
struct KernelSpec {
  int64_t head_dim;
  int64_t value_dim;
  std::string_view dtype = "bf16";
  std::string_view scoring = "folded";
  std::string_view bias_dtype = "none";
  std::string_view bias_layout = "none";
  std::string_view kind = "forward";
  bool dropout = false;
  bool packed = false;
  std::string_view pages = "none";
  bool small_pages = false;
  int64_t rows = 0;

  auto operator<=>(const KernelSpec&) const = default;
  std::string json() const;

  // Whether tuned kernels are built for it, on some chip.
  bool is_plain() const {
    return dtype != "fp32" && (head_dim == 64 || head_dim == 128 || head_dim == 256) &&
           value_dim == head_dim && scoring == "folded" && bias_dtype == "none" && !dropout;
  }
};

KernelSpec kernel_spec(const Problem& problem, std::string_view kind = "forward");

// The stride of a dimension of size 1 may be anything, so it must not spoil an alignment check.
inline int64_t used_stride(const at::Tensor& tensor, int64_t dim) {
  return tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
}

inline int64_t row_stride(const at::Tensor& tensor) {
  return tensor.size(2) > 1 ? tensor.stride(2) : tensor.size(3);
}

// Whether the last dimension of a 4-D tensor is dense and each row starts on a multiple of `bytes`.
bool has_aligned_rows(const at::Tensor& tensor, int64_t bytes);

}  // namespace sdpa_rocm
