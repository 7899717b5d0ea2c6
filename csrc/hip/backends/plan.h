// A kernel loaded on a GPU with all that its launch needs, and the cache of those.
#pragma once

#include <functional>
#include <memory>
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

using KernelSource = std::function<KernelImage(const std::string& architecture, const KernelSpec&)>;

void set_kernel_source(KernelSource source);

std::shared_ptr<const Plan> plan_for(const Gpu& gpu, const KernelSpec& spec);

// Unloads every module. No kernel may be running, and no captured graph may be replayed later.
void clear_plans();

}  // namespace sdpa_rocm
