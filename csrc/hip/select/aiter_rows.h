// Each element's rows fall into three runs. The first see no key, and AITER's kernels never get
// them. The next see keys up to the diagonal. The last see every key.
#pragma once

#include "problem/problem.h"

namespace sdpa_rocm {

// Where the runs end. kernels/aiter_glue/shares.py works out the same on the device.
struct RowSplit {
  int64_t empty_end;
  int64_t diagonal_end;
  int64_t diagonal_keys;  // that the last of the causal rows sees
};

// What the host can tell.
struct RowRuns {
  std::optional<RowSplit> dense;  // absent if a length is in device memory
  bool has_causal, has_plain;     // whether the second and the third run may have rows
};

bool has_device_lengths(const Problem& problem);
RowRuns row_runs(const Problem& problem);

}  // namespace sdpa_rocm
