// Whether AITER's kernels can compute a problem exactly, and with which launches. Launches nothing.
//
// They know one mask: causal, aligned to the bottom right. So each element's rows are split in
// three. The first see no key. The next see keys up to the diagonal, and go to a causal kernel.
// The last see every key, and go to a plain one.
#pragma once

#include <variant>

#include "asm_loader/library.h"
#include "kernel_spec.h"

namespace sdpa_rocm {

// Where the three runs of rows end, when no length is in device memory.
// kernels/asm_helpers.py works out the same on the device.
struct RowSplit {
  int64_t empty_end;
  int64_t diagonal_end;
  int64_t diagonal_keys;  // that the last of the causal rows sees
};

struct AsmSchedule {
  std::optional<RowSplit> dense;                 // absent if the grouped kernels run
  std::shared_ptr<const AsmFile> causal, plain;  // null if not needed
  int64_t elements_per_launch;
};

using Refusal = std::string;

std::variant<AsmSchedule, Refusal> schedule_asm(const Problem& problem, bool must_be_faster);

// The schedule counts on the output that we would allocate. This is for any buffer: how many
// batch elements one launch can then take, or 0 if the kernels cannot write to it.
int64_t elements_per_launch_into(const Problem& problem, const at::Tensor& output);

KernelSpec asm_prepare_spec();
KernelSpec asm_finish_spec(const Problem& problem);

}  // namespace sdpa_rocm
