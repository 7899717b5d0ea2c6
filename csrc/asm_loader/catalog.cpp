#include "catalog.h"

#include <algorithm>
#include <vector>

namespace sdpa_rocm {
namespace {

// A file is called <stem>[<causal>]<rounding>[_group].co. Only the gfx9 families have groups.
struct Family {
  std::string_view architecture;
  bool is_mi308;
  int64_t head_dim, value_dim;
  uint32_t tile_rows, threads;
  std::string folder, stem, causal, rounding;
};

AsmKernel described(const AsmKind& kind, const std::string& folder, const std::string& stem,
                    const std::string& function, uint32_t tile_rows, uint32_t threads) {
  return {kind,
          folder + "/" + stem + ".co",
          "aiter::" + function,
          "_ZN5aiter" + std::to_string(function.size()) + function + "E",
          tile_rows,
          threads};
}

void add_forward_kernels(std::vector<AsmKernel>& kernels) {
  // clang-format off
  const Family families[] = {
      {"gfx942",  false, 128, 128, 256, 512, "fmha_v3_fwd/MI300", "fwd_hd128_bf16",       "_causal", "_rtne"},
      {"gfx942",  false, 192, 128, 128, 256, "fmha_v3_fwd/MI300", "fwd_hd192x128_bf16",   "_causal", "_rtne"},
      {"gfx942",  true,  128, 128, 256, 512, "fmha_v3_fwd/MI308", "fwd_hd128_bf16",       "_causal", "_rtne"},
      {"gfx942",  true,  192, 128, 128, 256, "fmha_v3_fwd/MI308", "fwd_hd192x128_bf16",   "_causal", "_rtne"},
      {"gfx950",  false, 128, 128, 256, 512, "fmha_v3_fwd",       "fwd_hd128_bf16",       "_causal", ""},
      {"gfx950",  false, 192, 128, 128, 256, "fmha_v3_fwd",       "fwd_hd192_hd128_bf16", "_causal", ""},
      {"gfx1250", false, 128, 128, 128, 128, "fmha_fwd_bf16", "fmha_bf16_pertokenBf16_hd128_128x256", "_mask", ""},
      {"gfx1250", false,  64,  64, 128, 128, "fmha_fwd_bf16", "fmha_bf16_pertokenBf16_hd64_128x256",  "_mask", ""},
  };
  // clang-format on
  for (const Family& family : families) {
    const bool is_gfx9 = family.architecture != "gfx1250";
    for (int is_grouped = 0; is_grouped <= is_gfx9; ++is_grouped) {
      for (const bool is_causal : {false, true}) {
        const std::string stem = family.stem + (is_causal ? family.causal : "") + family.rounding +
                                 (is_grouped ? "_group" : "");
        const AsmKind kind{family.architecture, family.is_mi308, family.head_dim,
                           family.value_dim,    is_causal,       is_grouped == 1};
        kernels.push_back(described(kind, family.folder, stem, (is_gfx9 ? "fmha_" : "") + stem,
                                    family.tile_rows, family.threads));
      }
    }
  }
}

// A file is called bwd_hd128_<dtype><mask>_a32_<suffix>[_group].co.
struct BackwardFamily {
  std::string_view architecture;
  std::string dtype, suffix;
  uint32_t tile_keys, threads;
};

// gfx942's fp16 kernels are left out. They round toward zero, so an overflow would give 65504,
// which a loss scaler cannot see.
void add_backward_kernels(std::vector<AsmKernel>& kernels) {
  // clang-format off
  const BackwardFamily families[] = {
      {"gfx942",  "bf16", "rtne_psskddv", 192, 256},
      {"gfx950",  "bf16", "psskddv",      256, 256},
      {"gfx950",  "fp16", "psskddv",      256, 256},
      {"gfx1250", "bf16", "pssk",         128, 128},
  };
  // clang-format on
  for (const BackwardFamily& family : families) {
    const bool is_gfx9 = family.architecture != "gfx1250";
    for (int is_grouped = 0; is_grouped <= is_gfx9; ++is_grouped) {
      for (const std::string mask : {"", "_causal_br", "_causal"}) {
        const AsmKind kind{.architecture = family.architecture,
                           .head_dim = 128,
                           .value_dim = 128,
                           .is_causal = !mask.empty(),
                           .is_grouped = is_grouped == 1,
                           .is_backward = true,
                           .is_fp16 = family.dtype == "fp16",
                           .is_top_left = mask == "_causal"};
        if (kind.is_top_left && !is_gfx9) continue;
        const std::string stem = "bwd_hd128_" + family.dtype + mask + "_a32_" + family.suffix +
                                 (is_grouped ? "_group" : "");
        kernels.push_back(
            described(kind, "fmha_v3_bwd", stem, "fmha_" + stem, family.tile_keys, family.threads));
      }
    }
  }
}

std::vector<AsmKernel> list_kernels() {
  std::vector<AsmKernel> kernels;
  add_forward_kernels(kernels);
  add_backward_kernels(kernels);
  return kernels;
}

}  // namespace

std::span<const AsmKernel> asm_catalog() {
  static const auto& kernels = *new std::vector(list_kernels());  // Plans outlive static objects.
  return kernels;
}

const AsmKernel* find_asm_kernel(const AsmKind& kind) {
  const auto kernels = asm_catalog();
  const auto found =
      std::ranges::find_if(kernels, [&](const AsmKind& other) { return other == kind; });
  return found == kernels.end() ? nullptr : &*found;
}

}  // namespace sdpa_rocm
