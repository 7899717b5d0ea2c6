#include "kernel_spec.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kPageRun = 16;  // as in generator/spec.py

std::string_view scoring_of(const Problem& problem) {
  if (problem.softcap) return "softcap";
  // Folding the scale into the exponent needs it to keep the scores' order, and to stay a normal
  // fp32. A floating bias has to be added to scaled scores.
  const double limit = problem.alibi_slopes.defined() ? 1e10 : 1e30;  // It divides the slopes.
  const bool folds = problem.scale > 1 / limit && problem.scale < limit;
  const bool adds_bias = problem.bias.defined() && problem.bias.scalar_type() != at::kBool;
  return folds && !adds_bias ? "folded" : "scaled";
}

std::string_view bias_layout_of(const Problem& problem) {
  const at::Tensor& bias = problem.bias;
  if (!bias.defined()) return "none";
  if (used_stride(bias, 2) == 0) return "keys";
  const bool in_vectors = has_aligned_rows(bias, kVectorBytes) &&
                          problem.keys.size * bias.element_size() % kVectorBytes == 0;
  return in_vectors ? "aligned" : "strided";
}

}  // namespace

std::string_view short_name(at::ScalarType type) {
  switch (type) {
    case at::kBFloat16:
      return "bf16";
    case at::kHalf:
      return "fp16";
    case at::kFloat:
      return "fp32";
    case at::kBool:
      return "bool";
    case at::kFloat8_e4m3fn:
      return "e4m3fn";
    case at::kFloat8_e4m3fnuz:
      return "e4m3fnuz";
    default:
      TORCH_INTERNAL_ASSERT(false, "no kernel reads ", type);
  }
}

bool has_aligned_rows(const at::Tensor& tensor, int64_t bytes) {
  bool aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % bytes == 0;
  for (int64_t dim = 0; dim < 3; ++dim) {
    aligned &= used_stride(tensor, dim) * tensor.element_size() % bytes == 0;
  }
  return aligned && (tensor.size(3) == 1 || tensor.stride(3) == 1);
}

const Splitting& splitting_for(const Problem& problem, const Kind& kind, int64_t queries) {
  const std::string& chip = problem.gpu->architecture;
  const Splitting* found = nullptr;
  for (const Splitting& each : kind.splittings) {
    const bool is_enough = found && found->rows >= queries * (problem.heads / problem.key_heads);
    const auto is_chip = [&](const std::string& name) { return chip.starts_with(name); };
    if (!is_enough && problem.head_dim <= each.widest && std::ranges::any_of(each.chips, is_chip))
      found = &each;
  }
  TORCH_CHECK(found, "sdpa_rocm: the record of ", kind.name, " has no splitting for ", chip);
  return *found;
}

KernelSpec kernel_spec(const Problem& problem, const Kind& kind, int64_t queries) {
  KernelSpec spec{&kind};
  if (kind.depends_on_rows) {
    // Without values the logsumexp is still wanted. The keys stand in, or in backward some zeros.
    const int64_t stand_in = kind.is_backward ? 1 : problem.head_dim;
    spec.head_dim = problem.head_dim;
    spec.value_dim = problem.value_dim > 0 ? problem.value_dim : stand_in;
    spec.dtype = short_name(problem.query.scalar_type());
    spec.packed = problem.queries.is_packed();
    if (problem.keys.paging) spec.pages = short_name(problem.key.scalar_type());
  }
  if (kind.depends_on_scores) {
    spec.scoring = scoring_of(problem);
    spec.dropout = problem.dropout_p > 0;
    spec.alibi = problem.alibi_slopes.defined();
  }
  if (kind.depends_on_bias && problem.bias.defined()) {
    spec.bias_dtype = short_name(problem.bias.scalar_type());
    spec.bias_layout = kind.tuned ? "cells" : bias_layout_of(problem);
  }
  if (problem.keys.paging && kind.depends_on_scores)
    spec.small_pages = problem.key.size(2) % kPageRun != 0;
  if (kind.grid == GridRule::Splits) {
    spec.rows = splitting_for(problem, kind, queries ? queries : problem.queries.longest).rows;
    if (spec.scoring == "folded") spec.scoring = "scaled";
  }
  spec.extras = kind.depends_on_extras &&
                (problem.bias.defined() || problem.dropout_p > 0 || problem.sinks.defined());
  return spec;
}

std::string KernelSpec::json() const {
  return c10::str(R"({"dtype": ")", dtype, R"(", "head_dim": )", head_dim, R"(, "value_dim": )",
                  value_dim, R"(, "scoring": ")", scoring, R"(", "bias_dtype": ")", bias_dtype,
                  R"(", "bias_layout": ")", bias_layout, R"(", "kind": ")", kind->name,
                  R"(", "dropout": )", dropout ? "true" : "false", R"(, "packed": )",
                  packed ? "true" : "false", R"(, "pages": ")", pages, R"(", "small_pages": )",
                  small_pages ? "true" : "false", R"(, "rows": )", rows, R"(, "alibi": )",
                  alibi ? "true" : "false", R"(, "extras": )", extras ? "true" : "false", "}");
}

}  // namespace sdpa_rocm
