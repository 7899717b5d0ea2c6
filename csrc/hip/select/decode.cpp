// Which calls take the decode kernels, and how those split the keys.
#include "choice.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kKeysOfOneTile = 64;
constexpr int64_t kLargestDecodedHeadDim = 256;  // without pages

// kernels/decode/plan.py has the same two.
constexpr int64_t kMostSplits = 512;
constexpr int64_t kBalancingLength = 4;  // of a split, in shortest ones

int64_t splits_for(const Problem& problem, const Splitting& rule, int64_t workgroups) {
  const int64_t units = problem.gpu->compute_units;
  const int64_t window = std::min(problem.band.left.value_or(problem.keys.size), problem.keys.size);
  const int64_t keys = problem.band.right == 0
                           ? std::min(problem.keys.size, window + problem.queries.size)
                           : problem.keys.size;
  const int64_t filling = rule.residents * units / workgroups;
  int64_t splits = std::min(filling, keys / rule.shortest);
  if ((problem.batch > 1 && problem.keys.is_padded()) || filling < 2) {
    const int64_t balancing = rule.balancing * units / workgroups;
    splits = std::max(splits, std::min(balancing, keys / (kBalancingLength * rule.shortest)));
  }
  return std::clamp<int64_t>(splits, 1, kMostSplits);
}

StepLimits limits_for(const Problem& problem, const Splitting& rule, bool has_chunks) {
  const int64_t tokens = problem.queries.size, group = problem.heads / problem.key_heads;
  const auto tiles_of = [&](int64_t rows) { return (rows * group + rule.rows - 1) / rule.rows; };
  int64_t tiles = std::min(tokens * tiles_of(1), tokens * group / rule.rows + problem.runs());
  if (has_chunks) tiles = std::min(tiles, problem.runs() * tiles_of(kMostDecodedQueries));
  const int64_t most = problem.sequences() == 0 || problem.keys.size < 2 * rule.shortest
                           ? 0
                           : tiles * (problem.keys.size / rule.shortest);
  const auto on_chip = [&](int64_t per_unit) {
    return std::min(most, per_unit * problem.gpu->compute_units / problem.key_heads);
  };
  return {has_chunks ? kMostDecodedQueries : INT32_MAX, tiles, on_chip(rule.residents),
          on_chip(rule.balancing), rule.shortest};
}

}  // namespace

const char* why_not_decode(const Problem& problem) {
  if (problem.queries.longest > kMostDecodedQueries) return nullptr;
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
  return problem.queries.longest <= kMostDecodedQueries &&
         (problem.keys.paging || !why_not_decode(problem));
}

std::optional<Problem> without_plan(const Problem& problem) {
  const Seqlens& queries = problem.queries;
  // Tokens that are known to be padding would widen the tile.
  if (!problem.is_step() || problem.sequences() != 1 || queries.size > kMostDecodedQueries ||
      queries.longest < queries.size)
    return std::nullopt;
  Problem padded = problem;
  padded.queries = {.size = queries.size,
                    .longest = queries.size,
                    .lengths = queries.raw_offsets.slice(0, 1),
                    .starts = queries.raw_offsets};
  return padded;
}

void add_decode(const Problem& problem, const Inventory& inventory, Choice& choice) {
  const bool has_chunks = !choice.kernels.empty();
  // Beside chunks, most sequences have one row.
  const int64_t queries = has_chunks ? 1 : std::max<int64_t>(problem.queries.longest, 1);
  const Kind& kind = decode_kind_for(problem, queries, inventory);
  const Splitting& rule = splitting_for(problem, kind, queries);
  if (problem.is_step()) {
    choice.kernels.insert(choice.kernels.begin(), kernel_spec(problem, kind_named("plan_step")));
    ++choice.main;
    choice.step = limits_for(problem, rule, has_chunks);
  } else {
    const int64_t rows = problem.queries.size * (problem.heads / problem.key_heads);
    const int64_t tiles = (rows + rule.rows - 1) / rule.rows;
    choice.splits = splits_for(problem, rule, problem.batch * problem.key_heads * tiles);
  }
  const KernelSpec spec = choice.kernels.emplace_back(kernel_spec(problem, kind, queries));
  if (choice.splits > 1 || choice.step.most_splits() > 0) {
    const bool has_its_own = kind.tuned && !kind.tuned->after.empty();
    const Kind& joining = kind_named(has_its_own ? kind.tuned->after.front() : "decode_combine");
    KernelSpec combine{&joining, spec.value_dim, spec.value_dim, spec.dtype};
    combine.packed = spec.packed;
    choice.kernels.push_back(combine);
  }
}

}  // namespace sdpa_rocm
