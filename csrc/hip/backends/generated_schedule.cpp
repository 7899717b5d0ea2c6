#include "generated_schedule.h"

#include <atomic>
#include <numeric>

namespace sdpa_rocm {
namespace {

constexpr int64_t kRowsOfOneTile = 128;
// With fewer, the portable kernels' tiles are full and the tuned ones' mostly empty.
std::atomic<int64_t> fewest_tuned_rows = kRowsOfOneTile + 1;
constexpr int64_t kWidestPingpong = 128;
// With fewer keys a workgroup ends too soon for the last ones to hold the chip up.
constexpr int64_t kFewestOrderedKeys = 1024;
// Ranking compares every pair, and a batch this large balances itself.
constexpr int64_t kLargestOrderedBatch = 1024;
// A queue counts in 32 bits, and a tile has at least 64 rows.
constexpr int64_t kMostQueuedRows = int64_t{1} << 33;

bool is_ragged(const Problem& problem) {
  return problem.batch > 1 && (problem.key_lengths.defined() || problem.query_lengths.defined() ||
                               problem.key_starts.defined());
}

}  // namespace

bool suits_hopper(const Problem& problem) {
  const int64_t rows = problem.batch * std::max(problem.queries, problem.keys) +
                       kRowsOfOneTile * problem.sequences();
  return problem.gpu->architecture == "sm_90" && problem.most_queries() >= fewest_tuned_rows &&
         problem.heads < kMostQueuedRows / rows;
}

std::optional<KernelSpec> tuned_forward_spec(const Problem& problem) {
  const bool suits_pingpong = problem.gpu->vendor == Vendor::Amd &&
                              problem.most_queries() >= fewest_tuned_rows &&
                              problem.head_dim <= kWidestPingpong;
  if (!suits_pingpong && !suits_hopper(problem)) return {};
  const KernelSpec spec =
      kernel_spec(problem, suits_pingpong ? "forward_pingpong" : "forward_hopper");
  return spec.is_plain() ? std::optional(spec) : std::nullopt;
}

int64_t exchange_fewest_tuned_rows(int64_t rows) { return fewest_tuned_rows.exchange(rows); }

std::optional<KernelSpec> ordering_spec(const Problem& problem) {
  const int64_t tiles = problem.batch * problem.heads * (problem.queries / kRowsOfOneTile);
  // Fewer all start at once, and more even out by themselves.
  const int64_t units = problem.gpu->compute_units;
  const bool may_straggle = tiles > 2 * units && tiles <= 32 * units;
  // Measured, it gains the portable kernels nothing on an H100.
  if (problem.gpu->vendor != Vendor::Amd || !is_ragged(problem) || !may_straggle ||
      problem.batch > kLargestOrderedBatch || problem.keys < kFewestOrderedKeys) {
    return std::nullopt;
  }
  return KernelSpec{.head_dim = 0, .value_dim = 0, .kind = "order_by_length"};
}

bool ranks_queue(const Problem& problem, bool is_backward) {
  return is_ragged(problem) && problem.batch <= kLargestOrderedBatch &&
         (!is_backward || problem.keys >= kFewestOrderedKeys);
}

int64_t heads_per_die(const Problem& problem) {
  // Dies cannot take over each other's work, so each needs an equal part of every length.
  const int64_t alike = problem.heads * (is_ragged(problem) ? 1 : problem.batch);
  const int64_t dies = problem.gpu->xcds;
  if (problem.gpu->vendor != Vendor::Amd || alike % dies != 0) return 1;
  return std::gcd(problem.heads / problem.key_heads, alike / dies);
}

}  // namespace sdpa_rocm
