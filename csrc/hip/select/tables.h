// The tables that the package hands over as it is imported. kernels/chips.py, kernels/registry.py,
// kernels/aiter_families.csv and asm/costs.py describe the fields.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "asm_loader/asm_kernel.h"
#include "runtime/gpu.h"

namespace sdpa_rocm {

struct Chip {
  std::string architecture;
  int64_t shared_bytes;
};

// The workgroups of a launch. launch/grids.cpp counts them.
enum class GridRule {
  Tiles,          // one for each tile of each head
  Strides,        // one for each compute unit, which strides over the tiles
  Queue,          // as many as are resident at once. They take tiles from a queue, and start early.
  AfterQueue,     // several for each of those. They start early too.
  BiasTiles,      // one for each square tile of the bias
  BiasRuns,       // one for each eighth of each run of a packed bias
  Heads,          // one for each head of the query
  Splits,         // one for each split of the keys, for each tile of a key head's stacked rows
  OutputColumns,  // one for each run of columns of each row
  Ranks,          // one for each sequence if they are ranked, else one
  RowEnds,        // as `Tiles`, before the sequences are ranked
  Trim,           // one for each sequence. Later kernels take the lengths that it writes.
  Single,
};

using Names = std::vector<std::string>;

struct Splitting {
  Names chips;
  int64_t rows, residents, balancing, shortest, widest;
};

struct Tuned {
  Names chips, dtypes, features, scorings, before, after;
  std::vector<std::pair<int64_t, int64_t>> head_dims;
  int64_t fewest_rows, fewest_keys, most_keys, most_visible, most_rows, fewest_units, slow_bias_dim;
  bool adds_dq, is_latent;
};

struct Kind {
  std::string name;
  GridRule grid;
  bool is_over_keys, is_backward;
  bool depends_on_rows, depends_on_scores, depends_on_bias, depends_on_extras;
  std::optional<Tuned> tuned;
  std::vector<Splitting> splittings;
};

struct Cost {
  std::string architecture;
  bool is_backward, is_ours, pairs;
  int64_t head_dim;
  double tile, residents, call_ns, row_ns, part_ns, start_ns, step_ns, edge_ns;
};

struct Tables {
  std::vector<Chip> chips;
  Chip oldest_nvidia;
  std::map<std::string, Kind, std::less<>> kinds;
  std::vector<const Kind*> tuned_kinds;  // in the order of preference
  std::vector<AsmKernel> asm_kernels;
  std::vector<Cost> costs;
};

// Tables are never freed, since plans point into them.
void set_tables(const Tables* tables);
const Tables& tables();

const Kind& kind_named(std::string_view name);

// These give null if the tables have none.
const Chip* find_chip(const Gpu& gpu);
// Where releases name a file differently there are several, and `after` asks for the next.
const AsmKernel* find_asm_kernel(AsmKind kind, const AsmKernel* after = nullptr);

// Why there are no generated kernels for this GPU, if there are none.
std::optional<std::string> architecture_refusal(const Gpu& gpu);

}  // namespace sdpa_rocm
