// A kernel loaded on a GPU with all that its launch needs, and the cache of those.
#pragma once

#include "select/choice.h"

namespace sdpa_rocm {

struct LaunchShape {
  int64_t tile_rows;
  uint32_t threads;
  uint32_t shared_bytes;
  int64_t scratch_bytes;  // of global memory, per workgroup
  bool has_residual;
};

// What the generator hands over.
struct KernelImage {
  std::string name;
  std::string symbol;
  std::vector<char> code;
  std::vector<std::pair<std::string, size_t>> parameters;  // name and bytes
  LaunchShape shape;
};

struct Plan {
  KernelSpec spec;
  Module module;
  void* function;
  std::vector<size_t> argument_offsets;  // into kernel::Arguments, one per parameter
  LaunchShape shape;

  const Kind& kind() const { return *spec.kind; }
};

// For a tuned kernel it may give the reason why there is no image.
using KernelSource = std::function<std::variant<KernelImage, Refusal>(
    const std::string& architecture, const KernelSpec&)>;
// Gives that reason, as far as it is known before compiling.
using KernelCheck =
    std::function<std::optional<Refusal>(const std::string& architecture, const KernelSpec&)>;

// Hears of all the kernels that a pass lacks, before the source is asked for the first.
using KernelNotice =
    std::function<void(const std::string& architecture, const std::vector<KernelSpec>&)>;

using TimingsSource = std::function<Timings(const std::string& architecture, int compute_units)>;

void set_timings_source(TimingsSource source);
void set_kernel_source(KernelSource source);
void set_kernel_check(KernelCheck check);
void set_kernel_notice(KernelNotice notice);

// Neither builds nor loads a kernel. The second keeps its answers, and so is quick enough for each
// call.
extern const Inventory kLooking, kRemembering;

// For a pass that is about to run. It builds and loads a tuned kernel to see whether it can be had.
Choice choose_to_run(const Problem& problem, const Pass& pass);

// All, and AITER's too, are loaded before any is launched, so that a failure leaves nothing half
// done.
using Plans = c10::SmallVector<std::shared_ptr<const Plan>, 8>;
Plans plans_for(const Gpu& gpu, const Choice& choice);

// Unloads every module. No kernel may be running, and no captured graph may be replayed later.
void clear_plans();

}  // namespace sdpa_rocm
