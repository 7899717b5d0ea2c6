// Which calls take the decode kernels, and how those split the keys.
#include "choice.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kMostQueries = 16;
constexpr int64_t kKeysOfOneTile = 64;
constexpr int64_t kNarrowTile = 16, kWideTile = 64;
constexpr int64_t kPageRun = 16;  // as in generator/spec.py

constexpr int64_t kMostSplits = 512;
// Splits are cut this short to fill the chip once, and the longer way to balance it beyond that.
constexpr int64_t kShortestSplit = 128, kShortestBalancingSplit = 512;
constexpr int64_t kBalancingWorkgroupsPerUnit = 16;

int64_t splits_for(const Problem& problem, int64_t workgroups) {
  const int64_t units = problem.gpu->compute_units;
  const int64_t window = std::min(problem.band.left.value_or(problem.keys.size), problem.keys.size);
  const int64_t keys = problem.band.right == 0
                           ? std::min(problem.keys.size, window + problem.queries.size)
                           : problem.keys.size;
  // Eight waves on each unit: a workgroup is one wave on AMD, and four on NVIDIA.
  const int64_t filling = (problem.gpu->vendor == Vendor::Amd ? 8 : 2) * units / workgroups;
  int64_t splits = std::min(filling, keys / kShortestSplit);
  if ((problem.batch > 1 && problem.keys.is_padded()) || filling < 2) {
    const int64_t balancing = kBalancingWorkgroupsPerUnit * units / workgroups;
    splits = std::max(splits, std::min(balancing, keys / kShortestBalancingSplit));
  }
  return std::clamp<int64_t>(splits, 1, kMostSplits);
}

}  // namespace

const char* why_not_decode(const Problem& problem) {
  if (problem.queries.longest > kMostQueries) return nullptr;
  if (problem.queries.is_packed()) return "decode takes no packed batch";
  if (problem.keys.size <= kKeysOfOneTile)
    return "decode is not expected to be faster for Sk up to 64";
  if (std::max(problem.head_dim, problem.value_dim) > kLargestDecodedHeadDim)
    return "decode takes D and Dv up to 256";
  if (problem.dropout_p > 0) return "decode takes no dropout";
  // A tile holds the rows of all the heads that share a key head.
  const at::Tensor& bias = problem.bias;
  const bool has_one_bias =
      !bias.defined() || (used_stride(bias, 2) == 0 &&
                          (used_stride(bias, 1) == 0 || problem.heads == problem.key_heads));
  return has_one_bias ? nullptr : "decode takes one row of bias for each key head";
}

bool suits_decode(const Problem& problem) {
  return problem.keys.paging ||
         (problem.queries.longest <= kMostQueries && !why_not_decode(problem));
}

Choice choose_decode(const Problem& problem) {
  const int64_t rows = problem.queries.size * (problem.heads / problem.key_heads);
  KernelSpec spec = kernel_spec(problem, kind_named("decode"));
  spec.rows = rows <= kNarrowTile ? kNarrowTile : kWideTile;
  if (spec.scoring == "folded") spec.scoring = "scaled";
  spec.small_pages = problem.keys.paging && problem.key.size(2) < kPageRun;
  const int64_t tiles = (rows + spec.rows - 1) / spec.rows;
  Choice choice{Tier::Tuned, {spec}};
  choice.splits = splits_for(problem, problem.batch * problem.key_heads * tiles);
  if (choice.splits > 1) {
    choice.kernels.push_back(
        {&kind_named("decode_combine"), spec.value_dim, spec.value_dim, spec.dtype});
  }
  return choice;
}

}  // namespace sdpa_rocm
