// The AITER kernels that we dispatch: what each computes, where it lies and how it is launched.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace sdpa_rocm {

// What a kernel computes. Unless it says otherwise: forward, in bf16, aligned to the bottom right.
struct AsmKind {
  std::string_view architecture;
  bool is_mi308;  // It has forward files of its own, which differ only in speed.
  int64_t head_dim;
  int64_t value_dim;
  bool is_causal;
  bool is_grouped;  // It reads each element's lengths and first rows from device memory.
  bool is_backward = false;
  bool is_fp16 = false;
  bool is_top_left = false;

  bool operator==(const AsmKind&) const = default;
};

struct AsmKernel : AsmKind {
  std::string file;  // within the architecture's folder
  std::string name;  // its symbol, demangled
  std::string symbol;
  uint32_t tile_rows;  // of the keys, in backward
  uint32_t threads;

  bool is_gfx1250() const { return architecture == "gfx1250"; }
};

std::span<const AsmKernel> asm_catalog();

// Null if AITER has none.
const AsmKernel* find_asm_kernel(const AsmKind& kind);

}  // namespace sdpa_rocm
