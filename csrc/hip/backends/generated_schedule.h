// Which generated kernels a call runs, unless it is one for decode, and how they share the work.
#pragma once

#include <optional>

#include "kernel_spec.h"

namespace sdpa_rocm {

// Whether the GPU is one, and the call is of a size for the kernels that are tuned for it.
bool suits_hopper(const Problem& problem);

// The kernel that is tuned for this chip and call. The portable one runs if it cannot be had.
std::optional<KernelSpec> tuned_forward_spec(const Problem& problem);

// Lets tests run either kernel on calls of every size.
int64_t exchange_fewest_tuned_rows(int64_t rows);

// The kernel that ranks the sequences by their work, where that is worth a launch.
std::optional<KernelSpec> ordering_spec(const Problem& problem);

// Whether Hopper's kernels take the longest sequences first. The kernel before them ranks those.
bool ranks_queue(const Problem& problem, bool is_backward);

inline bool is_queued(const KernelSpec& forward) { return forward.kind == "forward_hopper"; }

// The kernel that runs before such a one.
inline KernelSpec opening_spec() { return {.head_dim = 0, .value_dim = 0, .kind = "open_queue"}; }

// How many neighbouring query heads, all of one key head, to keep on one of the chip's dies.
int64_t heads_per_die(const Problem& problem);

}  // namespace sdpa_rocm
