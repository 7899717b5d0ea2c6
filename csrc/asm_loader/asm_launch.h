// One launch of an AITER forward kernel. The caller keeps every value within the kernels' limits.
#pragma once

#include "library.h"

namespace sdpa_rocm {

// Strides are in bytes.
struct AsmRows {
  const void* data;
  uint32_t batch, head, row;
};

// For a grouped kernel: running sums of the lengths [B + 1], and each element's first row [B].
struct AsmGroups {
  const int32_t *query_sums, *key_sums, *query_starts, *key_starts;
};

struct AsmCall {
  AsmRows query, key, value, output;
  void* logsumexp;
  uint32_t logsumexp_head;
  uint32_t batch, heads, heads_per_key_head, queries, keys;
  float scale;
  AsmGroups groups;
  const void* sinks;  // fp32 [heads], where takes_sinks()
};

inline bool takes_sinks(const AsmKernel& kernel) {
  return kernel.is_gfx1250() && kernel.head_dim == 64;
}

void launch_asm(const Gpu& gpu, const AsmFile& file, const AsmPlan& plan, const AsmCall& call,
                void* stream, std::span<const LaunchTensor> tensors);

}  // namespace sdpa_rocm
