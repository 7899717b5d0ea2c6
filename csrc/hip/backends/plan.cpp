#include "plan.h"

#include <iostream>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "forward_arguments.h"
#include "problem/settings.h"

namespace sdpa_rocm {
namespace {

struct PlanCache {
  std::shared_mutex mutex;
  std::map<std::pair<const Gpu*, KernelSpec>, std::shared_ptr<const Plan>> plans;
  KernelSource source;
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
    offsets.push_back(forward_argument_offset(name, bytes));
  }
  Module module(gpu, std::move(image.code));
  void* function = module.function(image.symbol, image.shape.shared_bytes);
  return {std::move(module), function, std::move(offsets), image.shape};
}

}  // namespace

void set_kernel_source(KernelSource source) {
  const std::unique_lock lock(cache().mutex);
  cache().source = std::move(source);
}

std::shared_ptr<const Plan> plan_for(const Gpu& gpu, const KernelSpec& spec) {
  auto& [mutex, plans, shared_source] = cache();
  const std::pair key(&gpu, spec);
  KernelSource source;
  {
    const std::shared_lock lock(mutex);
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
    source = shared_source;
  }

  // The source takes the GIL and may compile for seconds, so no lock is held. Threads that miss
  // together each load a module; the first to finish is kept and the others unload.
  const bool logs = log_setting.is_on();
  KernelImage image = source(gpu.architecture, spec);
  const auto plan = std::make_shared<const Plan>(load_plan(gpu, image));

  const std::unique_lock lock(mutex);
  const auto [entry, is_new] = plans.try_emplace(key, plan);
  if (is_new && logs) {
    std::cerr << c10::str("sdpa_rocm: new plan on device ", gpu.index, " (", gpu.architecture,
                          "): ", image.name, ", ", image.shape.tile_rows, " rows per workgroup, ",
                          image.shape.threads, " threads, ", image.shape.shared_bytes,
                          " bytes of shared memory\n");
  }
  return entry->second;
}

void clear_plans() {
  const std::unique_lock lock(cache().mutex);
  cache().plans.clear();
}

}  // namespace sdpa_rocm
