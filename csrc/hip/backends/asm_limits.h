// What AITER's kernels cannot do, forward and backward alike.
#pragma once

#include "kernel_spec.h"

namespace sdpa_rocm {

using Refusal = std::string;

inline constexpr int64_t kOffsetLimit = int64_t{1} << 32;  // The kernels add up offsets in 32 bits.
inline constexpr int64_t kRowsPastTheEnd = 512;            // that a kernel may form an offset for
inline constexpr int64_t kLargestGridSide = 65535;

// Of a 16-bit [B, H, S, D] tensor, in bytes.
struct Layout {
  static constexpr int64_t kElementBytes = 2;

  Layout(at::IntArrayRef sizes, at::IntArrayRef strides)
      : batch(sizes[0] > 1 ? strides[0] * kElementBytes : 0),
        row((sizes[2] > 1 ? strides[2] : sizes[3]) * kElementBytes),
        element_span((sizes[1] - 1) * strides[1] * kElementBytes +
                     (sizes[2] + kRowsPastTheEnd) * row) {}
  explicit Layout(const at::Tensor& tensor) : Layout(tensor.sizes(), tensor.strides()) {}

  int64_t elements_in_reach() const {
    return batch == 0 ? kLargestGridSide : 1 + (kOffsetLimit - 1 - element_span) / batch;
  }

  // A grouped kernel finds an element by its first row, which two tensors must share.
  bool shares_starts_with(const Layout& other) const {
    return batch % row == 0 && other.batch % other.row == 0 &&
           batch / row == other.batch / other.row;
  }

  int64_t batch, row, element_span;
};

std::optional<Refusal> feature_refusal(const Problem& problem);
std::optional<Refusal> span_refusal(const char* name, const Layout& layout);
std::optional<Refusal> tensor_refusal(const char* name, const at::Tensor& tensor);
std::optional<Refusal> input_refusal(const Problem& problem);  // for Q, K or V

// Why the generated kernels are expected to be faster, if they are.
std::optional<Refusal> speed_refusal(const Problem& problem, int64_t elements_per_launch);

// The sequences that the kernels get: those of a packed batch without its two of padding.
inline int64_t asm_sequences(const Problem& problem) {
  return problem.sequences() - 2 * problem.first_sequence();
}

}  // namespace sdpa_rocm
