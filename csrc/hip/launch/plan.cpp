#include "plan.h"

#include <iostream>

#include "kernel_arguments.h"
#include "runtime/settings.h"
#include "runtime/shared_cache.h"
#include "select/selector.h"

namespace sdpa_rocm {
namespace {

using Loaded = std::variant<Plan, Refusal>;

struct PlanCache {
  SharedCache<std::pair<const Gpu*, KernelSpec>, Loaded> plans;
  Replaceable<KernelSource> source;
  Replaceable<KernelCheck> check;
  SharedCache<std::pair<const Gpu*, KernelSpec>, std::optional<Refusal>> checked;
  Replaceable<KernelNotice> notice;
  SharedCache<const Gpu*, Timings> timings;
  Replaceable<TimingsSource> timings_source;
};

// Never destroyed: at exit the GPU runtime and Python may be gone first, and the driver frees
// modules with the process.
PlanCache& cache() {
  static auto& instance = *new PlanCache;
  return instance;
}

Plan load_plan(const Gpu& gpu, const KernelSpec& spec, KernelImage& image) {
  std::vector<size_t> offsets;
  for (const auto& [name, bytes] : image.parameters) {
    const auto* field = std::ranges::find(kernel::kFields, name, &kernel::Field::name);
    TORCH_CHECK(field != std::end(kernel::kFields) && field->bytes == bytes,
                "sdpa_rocm: a kernel takes '", name, "' of ", bytes,
                " bytes, which this build of the extension cannot pass; reinstall the package");
    offsets.push_back(field->offset);
  }
  Module module(gpu, std::move(image.code));
  void* function = module.function(image.symbol, image.shape.shared_bytes);
  return {spec, std::move(module), function, std::move(offsets), image.shape};
}

std::shared_ptr<const Loaded> load(const Gpu& gpu, const KernelSpec& spec) {
  std::string line;
  const auto [loaded, is_new] = cache().plans.get({&gpu, spec}, [&]() -> Loaded {
    const bool logs = is_on(kLogSetting);
    auto found = cache().source.get()(gpu.architecture, spec);
    auto* image = std::get_if<KernelImage>(&found);
    if (!image) return std::get<Refusal>(found);
    if (logs) {
      line = c10::str("sdpa_rocm: new plan on device ", gpu.index, " (", gpu.architecture,
                      "): ", image->name, ", ", image->shape.tile_rows, " rows per workgroup, ",
                      image->shape.threads, " threads, ", image->shape.shared_bytes,
                      " bytes of shared memory\n");
    }
    return load_plan(gpu, spec, *image);
  });
  if (is_new) std::cerr << line;
  return loaded;
}

std::optional<Refusal> refusal_in(const Loaded& loaded) {
  const auto* refusal = std::get_if<Refusal>(&loaded);
  return refusal ? std::optional(*refusal) : std::nullopt;
}

void give_notice(const Gpu& gpu, const Choice& choice) {
  std::vector<KernelSpec> lacking;
  for (const KernelSpec& spec : choice.kernels) {
    if (!cache().plans.find({&gpu, spec})) lacking.push_back(spec);
  }
  cache().notice.get()(gpu.architecture, lacking);
}

constexpr auto kLook = [](const Gpu& gpu, const KernelSpec& spec) {
  const auto known = cache().plans.find({&gpu, spec});
  return known ? refusal_in(*known) : cache().check.get()(gpu.architecture, spec);
};
constexpr auto kRemember = [](const Gpu& gpu, const KernelSpec& spec) {
  if (const auto known = cache().plans.find({&gpu, spec})) return refusal_in(*known);
  return *cache().checked.get({&gpu, spec}, [&] { return kLook(gpu, spec); }).value;
};
constexpr auto kFile = [](const AsmKernel& kernel) { return asm_file(kernel); };
constexpr auto kTimings = [](const Gpu& gpu) {
  const auto read = [&] {
    return cache().timings_source.get()(gpu.architecture, gpu.compute_units);
  };
  return cache().timings.get(&gpu, read).value;
};

}  // namespace

const Inventory kLooking{kLook, kFile, kTimings}, kRemembering{kRemember, kFile, kTimings};

Choice choose_to_run(const Problem& problem, const Pass& pass) {
  const auto try_loading = [&](const Gpu& gpu, const KernelSpec& spec) {
    if (const auto known = cache().plans.find({&gpu, spec})) return refusal_in(*known);
    give_notice(gpu, choose(problem, pass, kLooking));
    return refusal_in(*load(gpu, spec));
  };
  return choose(problem, pass, {try_loading, kFile, kTimings});
}

void set_timings_source(TimingsSource source) { cache().timings_source.set(std::move(source)); }
void set_kernel_source(KernelSource source) { cache().source.set(std::move(source)); }
void set_kernel_check(KernelCheck check) { cache().check.set(std::move(check)); }
void set_kernel_notice(KernelNotice notice) { cache().notice.set(std::move(notice)); }

Plans plans_for(const Gpu& gpu, const Choice& choice) {
  for (const auto& file : choice.aiter.files) asm_plan(gpu, file);
  Plans plans;
  for (const KernelSpec& spec : choice.kernels) {
    auto loaded = cache().plans.find({&gpu, spec});
    if (!loaded) {
      give_notice(gpu, choice);
      loaded = load(gpu, spec);
    }
    TORCH_CHECK(!refusal_in(*loaded), "sdpa_rocm: ", *refusal_in(*loaded));
    plans.emplace_back(loaded, &std::get<Plan>(*loaded));
  }
  return plans;
}

void clear_plans() {
  cache().plans.clear();
  cache().checked.clear();
  cache().timings.clear();
  clear_asm_plans();
}

}  // namespace sdpa_rocm
