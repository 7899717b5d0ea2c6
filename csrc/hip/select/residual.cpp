// Which forward calls keep the output's residual for backward (kernels/common/residual.py).
#include <ATen/Context.h>

#include "problem/call.h"
#include "problem/tensor_checks.h"
#include "runtime/devices.h"
#include "selector.h"

namespace sdpa_rocm {
namespace {

// A symbolic length counts as long, since a guard would split a compiled graph in two.
int64_t known(const c10::SymInt& length) { return length.maybe_as_int().value_or(INT64_MAX); }

bool has_one_pass_kernel(const Call& call) {
  const bool is_packed = call.op() == &kVarlen;
  const int64_t all_keys = known(call.input(1).sym_size(is_packed ? 0 : 2));
  const int64_t rows =
      known(is_packed ? call["max_seqlen_q"].toSymInt() : call.input(0).sym_size(2));
  const int64_t keys = is_packed ? known(call["max_seqlen_k"].toSymInt()) : all_keys;
  const c10::Device device = call.input(0).device();
  if (!device.is_cpu() && !(device.is_cuda() && at::hasCUDA())) return false;
  const Features features = features_of(call);
  // CPU memory may be that of an emulated AMD chip now, and of another or none the next time.
  const Gpu* gpu = gpu_of(device);
  const bool is_any_amd = device.is_cpu() && (!gpu || gpu->architecture.starts_with("gfx"));
  const auto fits = [&](const std::string& chip, std::pair<int64_t, int64_t> dims) {
    return (is_any_amd ? chip.starts_with("gfx") : chip == gpu->architecture) &&
           call.input(0).sym_size(-1) == dims.first && call.input(2).sym_size(-1) == dims.second;
  };
  for (const Kind* kind : tables().tuned_kinds) {
    const Tuned& tuned = *kind->tuned;
    if (!kind->is_backward || first_unserved(features, tuned.features) ||
        rows < tuned.fewest_rows || keys < tuned.fewest_keys ||
        (tuned.most_keys && all_keys > tuned.most_keys))
      continue;
    for (const std::string& chip : tuned.chips) {
      for (const auto& dims : tuned.head_dims) {
        if (fits(chip, dims)) return true;
      }
    }
  }
  const bool is_fp16 = call.input(0).scalar_type() == at::kHalf;
  return features.empty() && std::min(rows, keys) > kLongestShortSequence &&
         std::ranges::any_of(tables().asm_kernels, [&](const AsmKernel& kernel) {
           return kernel.is_backward && !kernel.has("no_residual") &&
                  (kernel.dtype == "fp16") == is_fp16 &&
                  std::ranges::any_of(kernel.head_dims,
                                      [&](auto dims) { return fits(kernel.architecture, dims); });
         });
}

}  // namespace

bool wants_residual(const Call& call) {
  const bool is_packed = call.op() == &kVarlen;
  for (const int index : {0, 1, 2}) {
    const at::Tensor& input = call.input(index);
    if (!wants_gradient(input) || input.dim() != (is_packed ? 3 : 4)) return false;
  }
  return call.input(0).element_size() == 2 && has_one_pass_kernel(call);
}

}  // namespace sdpa_rocm
