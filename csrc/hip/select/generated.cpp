// Which generated kernels a call runs: a tuned kind whose record serves it, else the portable ones.
#include <atomic>

#include "bias_cells.h"
#include "selector.h"

namespace sdpa_rocm {
namespace {

constexpr int64_t kRowsOfOneTile = 128;
std::atomic<int64_t> fewest_tuned_rows = -1;
// With fewer keys a workgroup ends too soon for the last ones to hold the chip up.
constexpr int64_t kFewestOrderedKeys = 1024;
constexpr int64_t kMostUnsplitKeys = 1024;  // of a chunk whose tiles leave the chip half idle
// Ranking compares every pair, and a batch this large balances itself.
constexpr int64_t kLargestOrderedBatch = 1024;
// A queue counts in 32 bits, and a tile has at least 64 rows.
constexpr int64_t kMostQueuedRows = int64_t{1} << 33;
// The tuned kernels' tanh is exact to about 2^-22, and the cap multiplies that.
constexpr double kLargestTunedCap = 128;
// A packed bias may be this large, or as large as Q, K and V. So memory stays linear in the
// lengths.
constexpr int64_t kBytesOfAnyPackedBias = 256 << 20;

std::string listed(const std::vector<std::pair<int64_t, int64_t>>& head_dims) {
  Names names;
  for (size_t first = 0, last = 0; first < head_dims.size(); first = ++last) {
    const auto [head_dim, value_dim] = head_dims[first];
    const auto follows = [&](size_t index) {
      return head_dims[index] ==
             std::pair{head_dims[index - 1].first + 8, head_dims[index - 1].second + 8};
    };
    while (last + 1 < head_dims.size() && follows(last + 1)) ++last;
    names.push_back(c10::str(head_dim, "/", value_dim));
    if (last > first)
      names.back() +=
          c10::str(" to ", head_dims[last].first, "/", head_dims[last].second, " in steps of 8");
  }
  return c10::Join(" or ", names);
}

// The most keys that one row sees.
int64_t most_visible(const Problem& problem) {
  const int64_t keys = problem.keys.longest;
  const auto side = [&](std::optional<int64_t> window) {
    return std::min(window.value_or(keys), keys);
  };
  return std::min(keys, side(problem.band.left) + side(problem.band.right) + 1);
}

bool has_room_for_bias(const Problem& problem) {
  const int64_t inputs = problem.query.nbytes() + problem.key.nbytes() + problem.value.nbytes();
  return BiasCells(problem, false).bytes <= std::max(kBytesOfAnyPackedBias, inputs);
}

// Such a bias is no mask, so it hides no tile, and packing it gains nothing.
bool is_faster_in_place(const Tuned& tuned, const Problem& problem) {
  return problem.head_dim <= tuned.slow_bias_dim && problem.bias.defined() &&
         problem.bias.is_floating_point() && used_stride(problem.bias, 1) != 0 &&
         used_stride(problem.bias, 2) != 0;
}

// Some kinds are only for short calls. Others stand behind them, so that needs no reason.
bool is_short_enough(const Tuned& tuned, const Problem& problem) {
  // `longest` is only the caller's word.
  return (!tuned.most_keys || problem.keys.size <= tuned.most_keys) &&
         (!tuned.most_visible || problem.queries.longest <= kRowsOfOneTile ||
          most_visible(problem) <= tuned.most_visible);
}

bool is_for(const Kind& kind, const Problem& problem, const Pass& pass) {
  return kind.is_backward == pass.is_backward && kind.grid != GridRule::Splits &&
         contains(kind.tuned->chips, problem.gpu->architecture) &&
         is_short_enough(*kind.tuned, problem);
}

// As `PAGE_FEATURES` in kernels/registry.py has them.
Features features_of_pages(const Problem& problem, const KernelSpec& spec) {
  Features features;
  // A decode kernel reads any cache in place, as if each batch element were a page.
  if (!problem.keys.paging && spec.kind->grid != GridRule::Splits) return features;
  // One whose columns lie apart is copied.
  const auto is_far = [](const at::Tensor& cache) {
    return (cache.stride(3) == 1 || cache.size(3) == 1) && !has_near_rows(cache);
  };
  if (is_far(problem.key) || is_far(problem.value)) features.push_back("far slots");
  if (!problem.keys.paging) return features;
  if (spec.small_pages) features.push_back("small pages");
  if (spec.pages != spec.dtype) features.push_back("fp8");
  if (problem.keys.paging->key_scale.defined() || problem.keys.paging->value_scale.defined())
    features.push_back("scales");
  return features;
}

// Null unless a paged call's chunks belong on the decode kernels, whatever else could serve them.
const char* why_no_chunks(const Problem& problem) {
  if (!problem.keys.paging) return nullptr;
  // The copy engine needs an address even for what it does not read.
  if (problem.key.size(0) == 0) return "the caches have no pages";
  const int64_t tiles = (problem.queries.size + kRowsOfOneTile - 1) / kRowsOfOneTile;
  const bool has_few_long_tiles =
      fewest_tuned_rows < 0 && most_visible(problem) > kMostUnsplitKeys &&
      2 * problem.batch * problem.heads * tiles < problem.gpu->compute_units;
  return has_few_long_tiles ? "the chunks have too few tiles to fill the chip" : nullptr;
}

bool decodes_on(const Kind& kind, const Gpu& gpu) {
  return kind.grid == GridRule::Splits && contains(kind.tuned->chips, gpu.architecture);
}

// The reason is put into words only if `why` is given, since a call has no time for that.
bool serves(const Kind& kind, const Problem& problem, const Pass& pass, const Inventory& inventory,
            Refusal* why = nullptr, int64_t decoded_queries = 0) {
  const auto no = [&](const auto&... words) {
    if (why) *why = c10::str(kind.name, words...);
    return false;
  };
  const Tuned& tuned = *kind.tuned;
  const KernelSpec spec = kernel_spec(problem, kind, decoded_queries);
  if (!contains(tuned.dtypes, spec.dtype)) return no(" takes no ", spec.dtype);
  if (!contains(tuned.head_dims, std::pair{spec.head_dim, spec.value_dim})) {
    return why && no(" takes D/Dv ", listed(tuned.head_dims), ", got ", problem.head_dim, "/",
                     problem.value_dim);
  }
  if (const auto* feature = first_unserved(problem.features, tuned.features)) {
    return no(" takes no ", *feature);
  }
  const Features of_pages = features_of_pages(problem, spec);
  if (const auto* feature = first_unserved(of_pages, tuned.features)) {
    return no(" takes no ", *feature);
  }
  if (tuned.is_latent && !problem.is_latent()) return no(" needs values that are part of the keys");
  if (!contains(tuned.scorings, spec.scoring) || std::abs(problem.scale) > 1e30)
    return no(" takes no scale of ", problem.scale);
  if (const double cap = problem.softcap.value_or(1); std::max(cap, 1 / cap) > kLargestTunedCap) {
    return no(" takes a soft cap from 1/", kLargestTunedCap, " to ", kLargestTunedCap, ", got ",
              cap);
  }
  const int64_t of_tests = fewest_tuned_rows;
  const int64_t fewest_rows = of_tests < 0       ? tuned.fewest_rows
                              : pass.is_backward ? std::max(of_tests, tuned.fewest_rows)
                                                 : of_tests;
  if (!decoded_queries && problem.queries.longest < fewest_rows) {
    return no(" is not expected to be faster for Sq up to ", fewest_rows - 1);
  }
  if (tuned.most_rows && decoded_queries * (problem.heads / problem.key_heads) > tuned.most_rows) {
    return no(" takes up to ", tuned.most_rows, " rows for each key head");
  }
  if (tuned.fewest_units * problem.sequences() * problem.key_heads > problem.gpu->compute_units) {
    return no(" is not expected to be faster for this many key heads");
  }
  if (problem.keys.longest < tuned.fewest_keys) {
    return no(" is not expected to be faster for Sk up to ", tuned.fewest_keys - 1);
  }
  // A tuned backward repays it, and with a bias only the tuned forward keeps the residual for that.
  if (of_tests < 0 && !pass.is_backward && !pass.has_residual &&
      is_faster_in_place(tuned, problem)) {
    return no(" is not expected to be faster with a floating bias for each head and row");
  }
  if (problem.bias.defined() && (problem.keys.size == 0 || !has_room_for_bias(problem))) {
    return no(" would copy a bias that is empty, or larger than both ", kBytesOfAnyPackedBias >> 20,
              " MiB and Q, K and V");
  }
  const int64_t rows = problem.batch * std::max(problem.queries.size, problem.keys.size) +
                       kRowsOfOneTile * problem.runs();
  if (kind.grid == GridRule::Queue && problem.heads >= kMostQueuedRows / rows) {
    return no(" cannot count this many tiles");
  }
  if (pass.is_backward) {
    if (pass.is_deterministic && tuned.adds_dq) {
      return no(" adds up dQ in no fixed order, and deterministic algorithms are on");
    }
    if (!pass.wanted.all_three())
      return no(" computes all of dQ, dK and dV, and not all are wanted");
    // Its deltas would take two more products, as in the portable kernels.
    if (!pass.has_residual) return no(" needs a residual, which forward did not keep");
  }
  auto missing = inventory.why_missing(*problem.gpu, spec);
  for (const std::string& name : tuned.after) {
    const Kind& later = kind_named(name);
    if (!missing && later.tuned)
      missing = inventory.why_missing(*problem.gpu, kernel_spec(problem, later));
  }
  return !missing || no(" cannot be had: ", *missing);
}

void add_other_gradients(const Problem& problem, const Pass& pass, Choice& choice) {
  if (pass.wanted.bias) choice.add(problem, "bwd_dbias");
  if (pass.wanted.sinks) choice.add(problem, "bwd_dsinks");
}

void add_bias_packing(const Kind& kind, const Problem& problem, Choice& choice) {
  if (kind.tuned && problem.bias.defined())
    choice.add(problem, kind.is_over_keys ? "pack_bias_by_key" : "pack_bias_by_row");
}

// A bias that sequences share says nothing of their padding.
void add_trimming(const Problem& problem, Choice& choice) {
  const bool may_pad = problem.batch == 1 ? problem.bias.defined() : problem.has_bias_by_batch();
  if (!may_pad || problem.queries.size <= kRowsOfOneTile) return;
  choice.add(problem, "bwd_find_ends");
  choice.add(problem, "bwd_trim");
}

bool can_be_ranked(const Problem& problem, const Choice& choice) {
  const bool has_masks = choice.tier == Tier::Tuned && problem.has_bias_by_batch();
  return (problem.is_ragged() || has_masks) && problem.batch <= kLargestOrderedBatch;
}

// Ranks the sequences by their work first, where that is worth a launch.
void add_ordering(const Problem& problem, bool is_over_keys, Choice& choice) {
  const int64_t rows =
      is_over_keys ? problem.key_heads * problem.keys.size : problem.heads * problem.queries.size;
  const int64_t tiles = problem.batch * rows / kRowsOfOneTile;
  // Fewer all start at once, and more even out by themselves.
  const int64_t units = problem.gpu->compute_units;
  const bool may_straggle = tiles > 2 * units && tiles <= 32 * units;
  // Measured, it gains the portable kernels nothing on an H100.
  choice.ranks = problem.gpu->vendor == Vendor::Amd && can_be_ranked(problem, choice) &&
                 may_straggle && problem.keys.size >= kFewestOrderedKeys;
  if (choice.ranks) choice.add(problem, "order_by_length");
}

Choice choose_tuned(const Kind& kind, const Problem& problem, const Pass& pass) {
  Choice choice{Tier::Tuned};
  add_bias_packing(kind, problem, choice);
  if (kind.is_backward) add_trimming(problem, choice);
  if (kind.grid == GridRule::Queue) {  // The kernel that opens the queue ranks them.
    choice.ranks = can_be_ranked(problem, choice) &&
                   (!kind.is_backward || problem.keys.size >= kFewestOrderedKeys);
  } else {
    add_ordering(problem, kind.is_over_keys, choice);
  }
  for (const std::string& name : kind.tuned->before) choice.add(problem, name);
  choice.mark_main();
  choice.kernels.push_back(kernel_spec(problem, kind));
  for (const std::string& name : kind.tuned->after) {
    add_bias_packing(kind_named(name), problem, choice);
    choice.add(problem, name);
  }
  if (kind.is_backward) choice.add_redo(problem);
  add_other_gradients(problem, pass, choice);
  return choice;
}

Choice choose_portable(const Problem& problem, const Pass& pass) {
  Choice choice{Tier::Portable};
  add_ordering(problem, /*is_over_keys=*/false, choice);
  choice.mark_main();
  if (!pass.is_backward) {
    choice.add(problem, "fwd");
    return choice;
  }
  const auto [query, key, any_value, bias, sinks] = pass.wanted;
  const bool value = any_value && problem.value_dim > 0;
  choice.add(problem, query ? "bwd_dq" : key || bias || sinks ? "bwd_delta" : "bwd_lse");
  if (key || value) choice.add(problem, !key ? "bwd_dv" : value ? "bwd_dkdv" : "bwd_dk");
  add_other_gradients(problem, pass, choice);
  return choice;
}

}  // namespace

int64_t exchange_fewest_tuned_rows(int64_t rows) { return fewest_tuned_rows.exchange(rows); }

const Kind* tuned_kind_for(const Problem& problem, const Pass& pass, const Inventory& inventory) {
  for (const Kind* kind : tables().tuned_kinds) {
    if (is_for(*kind, problem, pass) && serves(*kind, problem, pass, inventory)) return kind;
  }
  return nullptr;
}

const Kind& decode_kind_for(const Problem& problem, int64_t queries, const Inventory& inventory) {
  const bool is_wanted = fewest_tuned_rows <= problem.queries.longest;
  for (const Kind* kind : tables().tuned_kinds) {
    if (is_wanted && decodes_on(*kind, *problem.gpu) &&
        serves(*kind, problem, {}, inventory, nullptr, queries))
      return *kind;
  }
  return kind_named("decode");
}

Choice choose_generated(const Problem& problem, const Pass& pass, const Inventory& inventory) {
  if (is_empty(problem, pass)) return {Tier::Portable};
  if (const auto padded = without_plan(problem)) return choose_generated(*padded, pass, inventory);
  const bool is_paged = problem.keys.paging.has_value();
  const bool decodes = !pass.is_backward && (suits_decode(problem) || why_no_chunks(problem));
  const Kind* kind = decodes ? nullptr : tuned_kind_for(problem, pass, inventory);
  if (!kind && !decodes && !is_paged) return choose_portable(problem, pass);
  Choice choice = kind ? choose_tuned(*kind, problem, pass) : Choice{Tier::Tuned};
  if (!kind || problem.is_step()) add_decode(problem, inventory, choice);
  return choice;
}

std::optional<Refusal> why_only_decoded(const Problem& problem, const Inventory& inventory) {
  if (!problem.keys.paging || !problem.has_rows()) return std::nullopt;
  if (const auto padded = without_plan(problem)) return why_only_decoded(*padded, inventory);
  for (const Kind* kind : tables().tuned_kinds) {
    if (!decodes_on(*kind, *problem.gpu) || !kind->tuned->is_latent ||
        !contains(kind->tuned->head_dims, std::pair{problem.head_dim, problem.value_dim}))
      continue;
    Refusal reason;
    const int64_t queries = std::max<int64_t>(problem.queries.longest, 1);
    if (serves(*kind, problem, {}, inventory, &reason, queries)) return std::nullopt;
    return reason;
  }
  if (suits_decode(problem)) return std::nullopt;
  if (const char* reason = why_no_chunks(problem)) return reason;
  if (tuned_kind_for(problem, {}, inventory)) return std::nullopt;
  return why_not_tuned(problem, {}, inventory);
}

Refusal why_not_tuned(const Problem& problem, const Pass& pass, const Inventory& inventory) {
  if (is_empty(problem, pass)) return "there are no queries or no keys";
  Names reasons;
  for (const Kind* kind : tables().tuned_kinds) {
    if (!is_for(*kind, problem, pass)) continue;
    // The first that has these head sizes speaks for all. Else the general ones list theirs.
    const bool has_dims =
        contains(kind->tuned->head_dims, std::pair{problem.head_dim, problem.value_dim});
    if (has_dims) reasons.clear();
    if (has_dims || !(kind->tuned->most_keys || kind->tuned->most_visible)) {
      serves(*kind, problem, pass, inventory, &reasons.emplace_back());
    }
    if (has_dims) break;
  }
  if (reasons.empty()) {
    reasons.push_back(c10::str("there is no tuned ", pass.is_backward ? "backward" : "forward",
                               " kernel for ", problem.gpu->architecture));
  }
  const char* const of_decode = pass.is_backward ? nullptr : why_not_decode(problem);
  if (of_decode) reasons.emplace_back(of_decode);
  return c10::Join("; ", reasons);
}

}  // namespace sdpa_rocm
