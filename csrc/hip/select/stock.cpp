// The rules come from timings on an H100 (docs/integrations.md). AMD has the same ones, untimed.
#include "stock.h"

namespace sdpa_rocm {
namespace {

// PyTorch's fused kernels have tiles for longer sequences, and are slow to train wider heads.
constexpr int64_t kLongestOfOneTile = 64;
constexpr int64_t kWidestFlashHead = 256;
constexpr int64_t kMostDecodedRows = 16;

const char* why_cudnn_is_faster(const Problem& problem, bool is_training) {
  if (problem.queries.longest <= kMostDecodedRows && problem.keys.longest > kLongestOfOneTile)
    return "cuDNN is as fast at decoding";
  if (problem.bias.defined() || problem.dropout_p > 0) return nullptr;
  if (!is_training && problem.keys.longest > kLongestOfOneTile)
    return "cuDNN is as fast for inference with no mask";
  if (problem.head_dim > 32 && problem.head_dim < 64)
    return "cuDNN is faster for heads between 32 and 64 with no mask";
  return nullptr;
}

}  // namespace

const char* why_stock_is_faster(const Problem& problem, StockKernel stock, Tier forward,
                                std::optional<Tier> backward) {
  if (problem.query.element_size() > 2) return "PyTorch's kernels are faster in float32";
  if (stock == StockKernel::Math) return nullptr;
  if (stock == StockKernel::Cudnn) {
    if (const char* reason = why_cudnn_is_faster(problem, backward.has_value())) return reason;
  }
  if (forward != Tier::Portable && backward != Tier::Portable) return nullptr;
  const bool is_short =
      std::max(problem.queries.longest, problem.keys.longest) <= kLongestOfOneTile;
  const bool is_wide = backward && problem.head_dim > kWidestFlashHead;
  return is_short || is_wide ? nullptr
                             : "it would reach a portable kernel, and PyTorch's is faster";
}

}  // namespace sdpa_rocm
