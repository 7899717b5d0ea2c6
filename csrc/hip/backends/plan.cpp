#include "plan.h"

#include <iostream>

#include "asm_loader/library.h"
#include "kernel_arguments.h"
#include "runtime/settings.h"
#include "runtime/shared_cache.h"

namespace sdpa_rocm {
namespace {

struct PlanCache {
  SharedCache<std::pair<const Gpu*, KernelSpec>, std::optional<Plan>> plans;
  Replaceable<KernelSource> source;
};

// Never destroyed: at exit the GPU runtime and Python may be gone first, and the driver frees
// modules with the process.
PlanCache& cache() {
  static auto& instance = *new PlanCache;
  return instance;
}

Plan load_plan(const Gpu& gpu, KernelImage& image) {
  std::vector<size_t> offsets;
  for (const auto& [name, bytes] : image.parameters) {
    offsets.push_back(kernel_argument_offset(name, bytes));
  }
  Module module(gpu, std::move(image.code));
  void* function = module.function(image.symbol, image.shape.shared_bytes);
  return {std::move(module), function, std::move(offsets), image.shape};
}

}  // namespace

void set_kernel_source(KernelSource source) { cache().source.set(std::move(source)); }

std::shared_ptr<const Plan> plan_for(const Gpu& gpu, const KernelSpec& spec) {
  std::optional<std::string> logged_name;
  const auto [entry, is_new] = cache().plans.get({&gpu, spec}, [&] {
    const bool logs = log_setting.is_on();
    auto image = cache().source.get()(gpu.architecture, spec);
    if (image && logs) logged_name = image->name;
    return image ? std::optional(load_plan(gpu, *image)) : std::nullopt;
  });
  if (!*entry) return nullptr;
  const std::shared_ptr<const Plan> plan(entry, &**entry);
  if (is_new && logged_name) {
    std::cerr << c10::str("sdpa_rocm: new plan on device ", gpu.index, " (", gpu.architecture,
                          "): ", *logged_name, ", ", plan->shape.tile_rows, " rows per workgroup, ",
                          plan->shape.threads, " threads, ", plan->shape.shared_bytes,
                          " bytes of shared memory\n");
  }
  return plan;
}

void clear_plans() {
  cache().plans.clear();
  clear_asm_plans();
}

}  // namespace sdpa_rocm
