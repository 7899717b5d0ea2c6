// What the selector is asked, and what it answers: plain data, which a backend carries out.
#pragma once

#include <c10/util/FunctionRef.h>

#include <variant>

#include "aiter_rows.h"
#include "asm_loader/library.h"
#include "estimate.h"
#include "kernel_spec.h"
#include "problem/gradients.h"

namespace sdpa_rocm {

enum class Backend { Asm, Generated, Reference, Cpu };
enum class Tier { Asm, Tuned, Portable, Reference, Cpu };

struct Pass {
  std::optional<Backend> forced;
  bool has_residual;  // Forward is to keep one, or backward is given one.
  bool is_backward = false;
  Wanted wanted{};
  bool is_deterministic = false;
};

// Then no backend runs.
inline bool is_empty(const Problem& problem, const Pass& pass) {
  return !problem.has_rows() || (pass.is_backward && problem.keys.size == 0);
}

using Refusal = std::string;

// Which kernels can be had. The selector asks only about one that it would otherwise choose.
struct Inventory {
  c10::function_ref<std::optional<Refusal>(const Gpu&, const KernelSpec&)> why_missing;  // if tuned
  c10::function_ref<std::shared_ptr<const AsmFile>(const AsmKernel&)> file;
  c10::function_ref<std::shared_ptr<const Timings>(const Gpu&)> timings;
};

struct AsmSchedule {
  // Forward has a causal one, a plain one, or both in that order. Backward has one.
  c10::SmallVector<std::shared_ptr<const AsmFile>, 2> files;
  std::optional<RowSplit> dense;  // absent if the grouped kernels run
  int64_t elements_per_launch;
};

// What the host knows of a step's work. kernels/decode/plan.py divides it on the device.
struct StepLimits {
  int64_t most_decoded;                  // rows of a run; the longer ones are chunks
  int64_t decode_tiles;                  // of one key head, at most
  int64_t filling, balancing, shortest;  // as in `Step`, in kernels/arguments.py

  int64_t most_splits() const { return std::max(filling, balancing); }
};

struct Choice {
  Tier tier;
  c10::SmallVector<KernelSpec, 8> kernels;  // the generated ones, in the order of their launches
  size_t main = 0;     // the one that does most of the work, or that AITER's go before
  bool ranks = false;  // whether the longest sequences start first
  int64_t splits = 1;  // of each sequence's visible keys, in decode
  AsmSchedule aiter;
  StepLimits step{};

  void add(const Problem& problem, std::string_view kind) {
    kernels.push_back(kernel_spec(problem, kind_named(kind)));
  }
  void mark_main() { main = kernels.size(); }
  // They return at once unless a one-pass kernel could not serve the inputs (common/one_pass.py).
  void add_redo(const Problem& problem) {
    add(problem, "bwd_redo_dq");
    add(problem, "bwd_redo_dkdv");
  }
};

using Outcome = std::variant<Choice, Refusal>;

// The selector's parts, for a GPU that it has accepted.
Outcome choose_aiter_forward(const Problem& problem, const Pass& pass, const Inventory& inventory);
Outcome choose_aiter_backward(const Problem& problem, const Pass& pass, const Inventory& inventory);
Choice choose_generated(const Problem& problem, const Pass& pass, const Inventory& inventory);
// Null if no tuned kernel serves the pass.
const Kind* tuned_kind_for(const Problem& problem, const Pass& pass, const Inventory& inventory);
Refusal why_not_tuned(const Problem& problem, const Pass& pass, const Inventory& inventory);
// If a paged call's chunks, or MLA, run on a general decode kernel.
std::optional<Refusal> why_only_decoded(const Problem& problem, const Inventory& inventory);
// The first tuned kind that decodes tiles made for this many queries, else the portable one.
const Kind& decode_kind_for(const Problem& problem, int64_t queries, const Inventory& inventory);
// It goes by shapes and the chip alone, so a captured graph stays right as the lengths change.
// In a step, the kernels already chosen take the chunks.
void add_decode(const Problem& problem, const Inventory& inventory, Choice& choice);
// A step of one short sequence has nothing to plan. It runs as this call with padded queries.
std::optional<Problem> without_plan(const Problem& problem);
bool suits_decode(const Problem& problem);
const char* why_not_decode(const Problem& problem);  // null unless the call is short enough for it

}  // namespace sdpa_rocm
