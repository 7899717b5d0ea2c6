#include "asm_schedule.h"

#include "problem/results.h"
#include "problem/tensor_checks.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int64_t kOffsetLimit = int64_t{1} << 32;  // The kernels add up offsets in 32 bits.
constexpr int64_t kLargestRowBytes = 1 << 21;       // It goes through signed 24-bit multiplies.
constexpr int64_t kRowsPastTheEnd = 512;            // that a kernel may form an offset for
constexpr int64_t kLargestGridSide = 65535;
constexpr int64_t kSmallestTile = 128;
// The kernels fold the scale into an exponent, whose rounding overflows for logits near 1e9.
constexpr double kSmallestScale = 1e-30;
constexpr double kLargestScale = 1e3;
// AITER itself prefers other kernels up to here: most of a tile would be empty.
constexpr int64_t kMostQueriesOfAShortCall = 128;
constexpr int64_t kRowsThatFillAChip = 256 * 256;

// Of a [B, H, S, D] tensor, in bytes.
struct Layout {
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

Layout default_output_layout(const Problem& problem) {
  return {{problem.batch, problem.heads, problem.queries, problem.value_dim},
          dense_strides(problem, problem.query, problem.value_dim)};
}

std::optional<Refusal> span_refusal(const char* name, const Layout& layout) {
  if (layout.row > kLargestRowBytes) return c10::str("the rows of ", name, " are over 2 MiB apart");
  if (layout.element_span >= kOffsetLimit) {
    return c10::str("one batch element of ", name, " spans about 4 GiB or more");
  }
  return std::nullopt;
}

std::optional<Refusal> tensor_refusal(const char* name, const at::Tensor& tensor) {
  if (!has_aligned_rows(tensor, kVectorBytes) || row_stride(tensor) < tensor.size(3)) {
    return c10::str("the rows of ", name, " are not dense, apart and 16-byte aligned");
  }
  return span_refusal(name, Layout(tensor));
}

bool hides_keys_on_the_left(const Problem& problem) {
  if (!problem.band.left) return false;
  const int64_t reach = problem.band.bottom_right ? problem.keys : problem.queries;
  return problem.diagonal_offsets.defined() || *problem.band.left < reach - 1;
}

bool has_device_lengths(const Problem& problem) {
  return problem.key_lengths.defined() || problem.query_lengths.defined() ||
         problem.key_starts.defined() || (problem.diagonal_offsets.defined() && problem.band.right);
}

AsmKind kind_of(const Problem& problem, bool is_causal, bool is_grouped) {
  return {problem.gpu->architecture,
          problem.gpu->is_mi308,
          problem.head_dim,
          problem.value_dim,
          is_causal,
          is_grouped};
}

std::optional<Refusal> feature_refusal(const Problem& problem) {
  const std::string& architecture = problem.gpu->architecture;
  if (!find_asm_kernel(kind_of(problem, false, false))) {
    return c10::str("AITER has no kernel for D ", problem.head_dim, " and Dv ", problem.value_dim,
                    " on ", architecture);
  }
  if (problem.query.scalar_type() != at::kBFloat16) {
    return c10::str("AITER's kernels take bfloat16, got ", dtype_name(problem.query.scalar_type()));
  }
  if (problem.bias.defined()) return "AITER's kernels take no bias";
  if (problem.dropout_p > 0) return "AITER's kernels take no dropout";
  if (problem.packing) return "packed batches are not dispatched to AITER's kernels";
  if (problem.softcap) return "AITER's kernels take no softcap";
  if (hides_keys_on_the_left(problem)) return "AITER's kernels take no window_left";
  if (problem.scale < kSmallestScale || problem.scale > kLargestScale) {
    return c10::str("AITER's kernels need a scale from ", kSmallestScale, " to ", kLargestScale,
                    ", got ", problem.scale);
  }
  if (has_device_lengths(problem) && !find_asm_kernel(kind_of(problem, false, true))) {
    return c10::str("AITER's kernels for ", architecture, " cannot read a padded batch in place");
  }
  if (!problem.has_rows() || problem.keys == 0) return "there are no queries or no keys";
  if (problem.heads > kLargestGridSide || problem.queries > kLargestGridSide * kSmallestTile) {
    return "Hq or Sq is too large for the grids of AITER's kernels";
  }
  return std::nullopt;
}

std::optional<Refusal> layout_refusal(const Problem& problem) {
  if (auto reason = tensor_refusal("query", problem.query)) return reason;
  if (auto reason = tensor_refusal("key", problem.key)) return reason;
  if (auto reason = tensor_refusal("value", problem.value)) return reason;
  return span_refusal("the output", default_output_layout(problem));
}

int64_t elements_per_launch(const Problem& problem, const Layout& output) {
  const Layout query(problem.query), key(problem.key), value(problem.value);
  int64_t count = std::min(problem.batch, kLargestGridSide);
  if (has_device_lengths(problem)) {
    if (!query.shares_starts_with(output) || !key.shares_starts_with(value)) return 1;
    // The logsumexp is addressed by the output's starts, in each head.
    const int64_t starts = output.batch / output.row;
    if (starts < problem.heads * problem.queries) {
      count = std::min(count, kOffsetLimit / (4 * problem.heads * std::max<int64_t>(starts, 1)));
    }
  }
  for (const Layout& layout : {query, key, value, output})
    count = std::min(count, layout.elements_in_reach());
  return std::max<int64_t>(count, 1);
}

RowSplit split_rows(const Problem& problem) {
  if (!problem.band.right) return {};
  const int64_t aligned = problem.band.bottom_right ? problem.keys - problem.queries : 0;
  const int64_t diagonal = aligned + std::min(*problem.band.right, problem.queries + problem.keys);
  if (diagonal >= problem.keys - 1) return {};
  const int64_t end = std::min(problem.keys - diagonal, problem.queries);
  return {std::max<int64_t>(-diagonal, 0), end, end + diagonal};
}

// Whether no live row can lie below the point where the diagonal leaves the keys.
bool ends_on_the_diagonal(const Problem& problem) {
  if (problem.diagonal_offsets.defined()) return false;
  if (problem.band.bottom_right) return *problem.band.right == 0;
  if (!problem.key_lengths.defined()) return *problem.band.right <= problem.keys - problem.queries;
  return *problem.band.right == 0 && problem.queries <= problem.keys &&
         problem.key_lengths.is_same(problem.query_lengths);
}

}  // namespace

std::variant<AsmSchedule, Refusal> schedule_asm(const Problem& problem, bool must_be_faster) {
  if (auto reason = feature_refusal(problem)) return *reason;
  if (auto reason = layout_refusal(problem)) return *reason;

  AsmSchedule schedule{.elements_per_launch =
                           elements_per_launch(problem, default_output_layout(problem))};
  if (must_be_faster && problem.queries <= kMostQueriesOfAShortCall) {
    return c10::str("it is not expected to be faster for Sq up to ", kMostQueriesOfAShortCall);
  }
  if (must_be_faster && schedule.elements_per_launch < problem.batch &&
      schedule.elements_per_launch * problem.heads * problem.queries < kRowsThatFillAChip) {
    return "these strides would split the batch into launches too small to be faster";
  }

  if (!has_device_lengths(problem)) schedule.dense = split_rows(problem);
  const auto& dense = schedule.dense;
  const bool needs_causal = dense ? dense->diagonal_end > 0 : problem.band.right.has_value();
  const bool needs_plain = dense ? dense->diagonal_end < problem.queries
                                 : !needs_causal || !ends_on_the_diagonal(problem);
  for (const bool is_causal : {true, false}) {
    if (!(is_causal ? needs_causal : needs_plain)) continue;
    auto& file = is_causal ? schedule.causal : schedule.plain;
    file = asm_file(*find_asm_kernel(kind_of(problem, is_causal, !dense)));
    if (file->refusal) return *file->refusal;
  }
  return schedule;
}

int64_t elements_per_launch_into(const Problem& problem, const at::Tensor& output) {
  return tensor_refusal("output", output) ? 0 : elements_per_launch(problem, Layout(output));
}

KernelSpec asm_prepare_spec() { return {.kind = "asm_prepare"}; }

KernelSpec asm_finish_spec(const Problem& problem) {
  return {.head_dim = problem.value_dim, .value_dim = problem.value_dim, .kind = "asm_finish"};
}

}  // namespace sdpa_rocm
