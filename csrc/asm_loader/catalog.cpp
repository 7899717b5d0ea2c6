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

std::vector<AsmKernel> list_kernels() {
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
  std::vector<AsmKernel> kernels;
  for (const Family& family : families) {
    const bool is_gfx9 = family.architecture != "gfx1250";
    for (int is_grouped = 0; is_grouped <= is_gfx9; ++is_grouped) {
      for (const bool is_causal : {false, true}) {
        const std::string stem = family.stem + (is_causal ? family.causal : "") + family.rounding +
                                 (is_grouped ? "_group" : "");
        const std::string function = (is_gfx9 ? "fmha_" : "") + stem;
        kernels.push_back({{family.architecture, family.is_mi308, family.head_dim, family.value_dim,
                            is_causal, is_grouped == 1},
                           family.folder + "/" + stem + ".co",
                           "aiter::" + function,
                           "_ZN5aiter" + std::to_string(function.size()) + function + "E",
                           family.tile_rows,
                           family.threads});
      }
    }
  }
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
