#include "decode_schedule.h"

#include <algorithm>

namespace sdpa_rocm {
namespace {

constexpr int64_t kMostQueries = 16;
constexpr int64_t kKeysOfOneTile = 64;
// generator/spec.py has these three too.
constexpr int64_t kNarrowTile = 16, kWideTile = 64;
constexpr int64_t kPageRun = 16;

constexpr int64_t kMostSegments = 512;
// Segments are cut this short to fill the chip once, and the longer way to balance it beyond that.
constexpr int64_t kShortestSegment = 128, kShortestBalancingSegment = 512;
constexpr int64_t kBalancingWorkgroupsPerUnit = 16;

// A tile holds the rows of all the heads that share a key head, and takes one row of bias.
bool suits_decode(const Problem& problem) {
  const at::Tensor& bias = problem.bias;
  const bool has_one_bias =
      !bias.defined() || (used_stride(bias, 2) == 0 &&
                          (used_stride(bias, 1) == 0 || problem.heads == problem.key_heads));
  return problem.queries <= kMostQueries && problem.keys > kKeysOfOneTile && has_one_bias &&
         !problem.packing && problem.dropout_p == 0;
}

int64_t segments_for(const Problem& problem, int64_t workgroups) {
  const int64_t units = problem.gpu->compute_units;
  const int64_t window = std::min(problem.band.left.value_or(problem.keys), problem.keys);
  const int64_t keys =
      problem.band.right == 0 ? std::min(problem.keys, window + problem.queries) : problem.keys;
  // Eight waves on each unit: a workgroup is one wave on AMD, and four on NVIDIA.
  const int64_t filling = (problem.gpu->vendor == Vendor::Amd ? 8 : 2) * units / workgroups;
  int64_t segments = std::min(filling, keys / kShortestSegment);
  const bool is_ragged =
      problem.batch > 1 && (problem.key_lengths.defined() || problem.key_starts.defined());
  if (is_ragged || filling < 2) {
    const int64_t balancing = kBalancingWorkgroupsPerUnit * units / workgroups;
    segments = std::max(segments, std::min(balancing, keys / kShortestBalancingSegment));
  }
  return std::clamp<int64_t>(segments, 1, kMostSegments);
}

}  // namespace

KernelSpec DecodeSchedule::join_spec() const {
  return {.head_dim = spec.value_dim,
          .value_dim = spec.value_dim,
          .dtype = spec.dtype,
          .kind = "decode_join"};
}

std::optional<DecodeSchedule> schedule_decode(const Problem& problem) {
  if (!problem.paging && !suits_decode(problem)) return std::nullopt;

  const int64_t rows = problem.queries * (problem.heads / problem.key_heads);
  KernelSpec spec = kernel_spec(problem);
  spec.kind = "decode";
  spec.rows = rows <= kNarrowTile ? kNarrowTile : kWideTile;
  if (spec.scoring == "folded") spec.scoring = "scaled";
  spec.small_pages = problem.paging && problem.key.size(2) < kPageRun;
  const int64_t tiles = (rows + spec.rows - 1) / spec.rows;
  return DecodeSchedule{spec, tiles,
                        segments_for(problem, problem.batch * problem.key_heads * tiles)};
}

}  // namespace sdpa_rocm
