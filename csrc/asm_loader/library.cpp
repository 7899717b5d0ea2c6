#include "library.h"

#include <iostream>

#include "runtime/settings.h"
#include "runtime/shared_cache.h"

namespace sdpa_rocm {
namespace {

struct Library {
  Replaceable<AsmSource> source;
  SharedCache<std::pair<const AsmKernel*, std::string>, AsmFile> files;
  SharedCache<std::pair<const Gpu*, std::shared_ptr<const AsmFile>>, AsmPlan> plans;
};

// Never destroyed: at exit the GPU runtime may be gone first.
Library& library() {
  static auto& instance = *new Library;
  return instance;
}

}  // namespace

void set_asm_source(AsmSource source) { library().source.set(std::move(source)); }

std::shared_ptr<const AsmFile> asm_file(const AsmKernel& kernel) {
  const auto find = [&] { return library().source.get()(kernel); };
  return library().files.get({&kernel, value_of(kAsmDirectorySetting)}, find).value;
}

std::shared_ptr<const AsmPlan> asm_plan(const Gpu& gpu,
                                        const std::shared_ptr<const AsmFile>& file) {
  bool logs = false;
  const auto [plan, is_new] = library().plans.get({&gpu, file}, [&] {
    logs = is_on(kLogSetting);
    Module module(gpu, file->image);
    void* function = module.function(file->kernel.symbol(), 0);
    return AsmPlan{std::move(module), function};
  });
  if (is_new && logs) {
    std::cerr << c10::str("sdpa_rocm: new plan on device ", gpu.index, " (", gpu.architecture,
                          "): ", file->kernel.name(), ", from ", file->kernel.file, "\n");
  }
  return plan;
}

void clear_asm_plans() {
  library().plans.clear();
  library().files.clear();
}

}  // namespace sdpa_rocm
