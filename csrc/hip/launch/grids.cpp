// The workgroups of each rule in select/tables.h, and the order in which they take the work.
#include <numeric>
#include <utility>

#include "kernel_launch.h"
#include "select/bias_cells.h"

namespace sdpa_rocm {
namespace {

// Far below HIP's 2^32 threads per grid, and a bound on the scratch memory of a launch.
constexpr int64_t kWorkgroupsPerLaunch = 1 << 20;
constexpr int64_t kQueueWords = 32;  // a cache line to itself
constexpr int64_t kEndingsPerWorkgroup = 8;
constexpr int64_t kCombinersPerUnit = 24;  // about as many as are resident

int64_t tiles_in(int64_t extent, const Plan& plan) {
  return (extent + plan.shape.tile_rows - 1) / plan.shape.tile_rows;
}

int64_t heads_of(const Problem& problem, const Plan& plan) {
  return plan.kind().is_over_keys ? problem.key_heads : problem.heads;
}

// As kernels/common/schedule.py counts them.
int64_t tiles_per_head(const Problem& problem, const Plan& plan) {
  const Seqlens& side = plan.kind().is_over_keys ? problem.keys : problem.queries;
  if (problem.is_step()) {  // At most. Only runs too long to be decoded have any.
    return side.size / plan.shape.tile_rows +
           std::min(problem.runs(), side.size / (kMostDecodedQueries + 1) + 1);
  }
  return side.is_packed() ? side.size / plan.shape.tile_rows + problem.runs()
                          : tiles_in(side.size, plan);
}

// How many neighbouring heads to keep on one XCD, where their tiles start from the longest.
int64_t heads_per_xcd(const Problem& problem, const Plan& plan) {
  // XCDs cannot take over each other's work, so each needs an equal part of every length.
  const bool is_uneven = problem.is_ragged() || problem.has_bias_by_batch();
  const int64_t alike = heads_of(problem, plan) * (is_uneven ? 1 : problem.batch);
  const int64_t xcds = problem.gpu->xcds;
  if (xcds == 0 || alike % xcds != 0) return 1;
  const int64_t group = std::gcd(heads_of(problem, plan) / problem.key_heads, alike / xcds);
  if (!plan.kind().tuned || problem.band.right != 0 || problem.band.left) return group;
  return group * causal_groups_together(alike / xcds / group,
                                        group * tiles_per_head(problem, plan) * xcds,
                                        all_tiles(problem, plan), problem.gpu->compute_units);
}

int64_t resident_workgroups(const Problem& problem, const Plan& plan) {
  const bool is_queued = plan.kind().grid == GridRule::Queue;
  const int64_t per_unit =
      is_queued ? find_chip(*problem.gpu)->shared_bytes / plan.shape.shared_bytes : 1;
  return std::min(problem.gpu->compute_units * per_unit, all_tiles(problem, plan));
}

}  // namespace

int64_t causal_groups_together(int64_t groups, int64_t tiles_of_one, int64_t tiles, int64_t units) {
  // Each further group takes room in L2, and with many tiles the end matters little.
  constexpr int64_t kMostGroups = 8, kRoundsToEvenOut = 4, kMostRounds = 16;
  int64_t together = 1;
  while (tiles <= kMostRounds * units && together < kMostGroups && groups % (2 * together) == 0 &&
         together * tiles_of_one < kRoundsToEvenOut * units)
    together *= 2;
  return together;
}

int64_t all_tiles(const Problem& problem, const Plan& plan) {
  return problem.batch * heads_of(problem, plan) * tiles_per_head(problem, plan);
}

void KernelLaunch::add_schedule(const Plan& main, bool ranks) {
  const bool is_queued = main.kind().grid == GridRule::Queue;
  if (!is_queued && !ranks) return;
  const bool has_progress = is_queued && main.kind().is_backward;
  const int64_t workgroups = is_queued ? resident_workgroups(problem_, main) : 0;
  const int64_t ranked = ranks ? problem_.batch : 0;
  const int64_t counters = has_progress ? workgroups + 2 * problem_.batch * problem_.heads : 0;
  const auto* const words = static_cast<const int32_t*>(
      workspace("the queue", {kQueueWords + ranked + counters}, at::kInt));
  const int32_t *order = words + kQueueWords, *progress = order + ranked;
  if (ranks) arguments.batch.grid.order = order;
  if (is_queued) arguments.queue.taken = words;
  if (has_progress) arguments.progress = {progress + workgroups, progress, i32(workgroups)};
  // A kernel that starts early writes its scratch at once. Memory allocated after the launch that
  // it overlaps may still be in use, or being filled, on the stream.
  reserve_scratch(main, workgroups);
}

void KernelLaunch::run(std::span<const std::shared_ptr<const Plan>> plans) {
  for (const auto& plan : plans) run(*plan);
}

void KernelLaunch::run(const Plan& plan) {
  const int64_t heads = heads_of(problem_, plan);
  switch (plan.kind().grid) {
    case GridRule::Tiles:
      return run_on_heads(plan, heads, tiles_per_head(problem_, plan),
                          heads_per_xcd(problem_, plan));
    case GridRule::Strides:
    case GridRule::Queue:
      set_pairs(0, problem_.batch * heads, heads, 1);
      return launch(plan, resident_workgroups(problem_, plan));
    case GridRule::AfterQueue:
      return launch(plan, kEndingsPerWorkgroup * arguments.progress.workgroups);
    case GridRule::BiasTiles:
      return run_on_bias(plan);
    case GridRule::BiasRuns:
      return pack_bias(plan);
    case GridRule::Heads:
      return launch(plan, heads);
    case GridRule::Splits:
      return decode(plan);
    case GridRule::OutputColumns:
      return combine(plan);
    case GridRule::Ranks:
      return launch(plan, arguments.batch.grid.order ? problem_.batch : 1);
    case GridRule::RowEnds:
      return find_row_ends(plan);
    case GridRule::Trim:
      return trim(plan);
    case GridRule::Single:
      return launch(plan, 1);
  }
}

void KernelLaunch::decode(const Plan& plan) {
  const kernel::Step& step = arguments.step;
  const int64_t rows = problem_.heads / problem_.key_heads * problem_.queries.size;
  const int64_t workgroups =
      problem_.is_step() ? int64_t{step.decode_tiles} + std::max(step.filling, step.balancing)
                         : tiles_in(rows, plan) * arguments.partials.splits;
  run_on_heads(plan, problem_.key_heads, workgroups, 1);
}

void KernelLaunch::combine(const Plan& plan) {
  const int64_t enough = kCombinersPerUnit * problem_.gpu->compute_units;
  int64_t rows = problem_.batch * problem_.heads * problem_.queries.size;
  if (problem_.is_step()) {
    // A sequence's rows are taken in turns, by as many workgroups as it is likely to have rows.
    const int64_t one_each = problem_.sequences() * problem_.heads;
    const bool has_chunks = arguments.step.most_decoded == kMostDecodedQueries;
    rows = one_each * (has_chunks ? 1 : (std::min(rows, enough) + one_each - 1) / one_each);
  }
  const int64_t parts = tiles_in(rows * plan.spec.tile_width(), plan);
  arguments.partials.takes_whole_rows = parts > enough;
  launch(plan, parts > enough ? rows : parts);
}

void KernelLaunch::run_on_heads(const Plan& plan, int64_t heads, int64_t workgroups,
                                int64_t per_xcd) {
  const int64_t pairs = problem_.batch * heads;
  const int64_t pairs_per_launch = std::clamp<int64_t>(kWorkgroupsPerLaunch / workgroups, 1, pairs);
  for (int64_t first = 0; first < pairs; first += pairs_per_launch) {
    const int64_t count = std::min(pairs_per_launch, pairs - first);
    set_pairs(first, count, heads, std::gcd(per_xcd, count));
    launch(plan, count * workgroups);
  }
}

void KernelLaunch::run_on_bias(const Plan& plan) {
  auto& [data, batch, heads, queries, keys, first] = arguments.grad_bias;
  const int64_t tiles = tiles_in(queries, plan) * tiles_in(keys, plan) * batch * heads;
  TORCH_CHECK(tiles <= INT32_MAX - kWorkgroupsPerLaunch, "sdpa_rocm: a bias of shape ",
              at::IntArrayRef({batch, heads, queries, keys}),
              " is too large for its gradient on a GPU");
  for (first = 0; first < tiles; first += kWorkgroupsPerLaunch) {
    launch(plan, std::min(kWorkgroupsPerLaunch, tiles - first));
  }
}

void KernelLaunch::pack_bias(const Plan& plan) {
  const BiasCells cells(problem_, plan.kind().is_over_keys);
  arguments.bias_cells = {workspace("the packed bias", {cells.bytes}, at::kByte),
                          workspace("the bias's granules", {cells.all_runs(), 2}, at::kLong),
                          i32(cells.batch),
                          i32(cells.heads),
                          i32(cells.runs),
                          i32(cells.steps),
                          i32(cells.shift)};
  const int64_t workgroups = cells.all_runs() * BiasCells::kEighths;
  for (int64_t& first = arguments.bias_cells.first_workgroup; first < workgroups;
       first += kWorkgroupsPerLaunch) {
    launch(plan, std::min(kWorkgroupsPerLaunch, workgroups - first));
  }
}

void KernelLaunch::find_row_ends(const Plan& plan) {
  const int64_t per_head = tiles_per_head(problem_, plan), tiles = problem_.heads * per_head;
  arguments.trimmed = {workspace("the rows' ends", {problem_.batch, tiles}, at::kInt), i32(tiles),
                       workspace("the trimmed lengths", {problem_.batch, 2}, at::kLong)};
  const void* const order = std::exchange(arguments.batch.grid.order, nullptr);
  run_on_heads(plan, problem_.heads, per_head, 1);
  arguments.batch.grid.order = order;
}

void KernelLaunch::trim(const Plan& plan) {
  launch(plan, problem_.batch);
  const auto* const pairs = static_cast<const int64_t*>(arguments.trimmed.sequences);
  arguments.batch.queries.lengths = {.data = pairs, .stride = 4, .words = 2};
  arguments.batch.diagonal_offsets = {.data = pairs + 1, .stride = 4, .words = 2};
}

void KernelLaunch::set_pairs(int64_t first, int64_t pairs, int64_t heads, int64_t per_xcd) {
  kernel::Grid& grid = arguments.batch.grid;
  grid = {first / heads, i32(first % heads),      i32(pairs),
          i32(per_xcd),  i32(problem_.gpu->xcds), grid.order};
}

}  // namespace sdpa_rocm
