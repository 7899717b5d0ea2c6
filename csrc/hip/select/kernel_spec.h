// What is fixed when a generated kernel is compiled. generator/spec.py describes each field.
#pragma once

#include <algorithm>
#include <bit>
#include <compare>
#include <string>
#include <string_view>

#include "problem/problem.h"
#include "tables.h"

namespace sdpa_rocm {

// Kernels address global memory in vectors of up to this many bytes.
inline constexpr int64_t kVectorBytes = 16;

// Keeps offsets within a tile below 2 GiB. kernels/common/tiles.py promises the compiler the same
// number.
inline constexpr int64_t kLargestRowStride = 1 << 21;

// Up to here a sequence's rows go to the decode kernels.
inline constexpr int64_t kMostDecodedQueries = 16;

// Up to here most of a tile of AITER's kernels would be empty.
inline constexpr int64_t kLongestShortSequence = 128;

// The strings are literals.
struct KernelSpec {
  const Kind* kind;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  std::string_view dtype = "bf16";
  std::string_view scoring = "folded";
  std::string_view bias_dtype = "none";
  std::string_view bias_layout = "none";
  bool dropout = false;
  bool packed = false;
  std::string_view pages = "none";
  bool small_pages = false;
  int64_t rows = 0;
  bool alibi = false;
  bool extras = false;

  auto operator<=>(const KernelSpec&) const = default;
  std::string json() const;
  // As in kernels/common/tiles.py.
  int64_t tile_width() const { return std::bit_ceil(std::max<uint64_t>(value_dim, 32)); }
};

// A decode kernel's tile is made for `queries`, by default those of the longest sequence.
KernelSpec kernel_spec(const Problem& problem, const Kind& kind, int64_t queries = 0);

// Of a decode kind, for a tile that is to hold the rows of this many queries.
const Splitting& splitting_for(const Problem& problem, const Kind& kind, int64_t queries);

// Such as "bf16".
std::string_view short_name(at::ScalarType type);

bool contains(const auto& values, const auto& value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

// Null if all are served.
inline const std::string_view* first_unserved(const Features& features, const Names& served) {
  const auto* found =
      std::ranges::find_if(features, [&](auto name) { return !contains(served, name); });
  return found == features.end() ? nullptr : found;
}

// The stride of a dimension of size 1 may be anything, so it must not spoil an alignment check.
inline int64_t used_stride(const at::Tensor& tensor, int64_t dim) {
  return tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
}

inline int64_t row_stride(const at::Tensor& tensor) {
  return tensor.size(2) > 1 ? tensor.stride(2) : tensor.size(3);
}

inline bool has_near_rows(const at::Tensor& tensor) {
  return row_stride(tensor) >= tensor.size(3) && row_stride(tensor) <= kLargestRowStride;
}

// Whether the last dimension of a 4-D tensor is dense and each row starts on a multiple of `bytes`.
bool has_aligned_rows(const at::Tensor& tensor, int64_t bytes);

}  // namespace sdpa_rocm
