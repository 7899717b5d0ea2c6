// A kernel loaded on a GPU with all that its launch needs, and the cache of those.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernel_spec.h"
#include "runtime/module.h"

namespace sdpa_rocm {

struct LaunchShape {
  int64_t tile_rows;
  uint32_t threads;
  uint32_t shared_bytes;
  int64_t scratch_bytes;  // of global memory, per workgroup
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
  Module module;
  void* function;
  std::vector<size_t> argument_offsets;  // into KernelArguments, one per parameter
  LaunchShape shape;
};

// It may have no image of a tuned kernel, and then says why itself.
using KernelSource =
    std::function<std::optional<KernelImage>(const std::string& architecture, const KernelSpec&)>;

void set_kernel_source(KernelSource source);

// Null only for a tuned kernel that the source lacks.
std::shared_ptr<const Plan> plan_for(const Gpu& gpu, const KernelSpec& spec);

// Unloads every module. No kernel may be running, and no captured graph may be replayed later.
void clear_plans();

}  // namespace sdpa_rocm
