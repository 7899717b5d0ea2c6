// Whether AITER's forward kernels can compute a problem exactly, and with which launches.
// Launches nothing.
//
// They know one mask: causal, aligned to the bottom right. So the rows that end on the diagonal go
// to a causal kernel, and those that see every key to a plain one.
#pragma once

#include <variant>

#include "asm_limits.h"
#include "asm_loader/library.h"
#include "asm_rows.h"

namespace sdpa_rocm {

struct AsmSchedule {
  std::optional<RowSplit> dense;                 // absent if the grouped kernels run
  std::shared_ptr<const AsmFile> causal, plain;  // null if not needed
  int64_t elements_per_launch;
};

std::variant<AsmSchedule, Refusal> schedule_asm(const Problem& problem, bool must_be_faster);

// The schedule counts on the output that we would allocate. This is for any buffer: how many
// batch elements one launch can then take, or 0 if the kernels cannot write to it.
int64_t elements_per_launch_into(const Problem& problem, const at::Tensor& output);

KernelSpec asm_prepare_spec();
KernelSpec asm_finish_spec(const Problem& problem);

}  // namespace sdpa_rocm
