// What the launches of all generated kernels share.
#pragma once

#include "kernel_arguments.h"
#include "plan.h"

namespace sdpa_rocm {

// A launch's arguments, and the tensors that they point into.
class KernelLaunch {
 public:
  // Fills in the shape, the band and the per-batch tensors.
  explicit KernelLaunch(const Problem& problem);
  KernelLaunch(const KernelLaunch&) = delete;

  // These note a tensor, which must outlive the launch.
  void* pointer(const char* name, const at::Tensor& tensor, bool is_written = false);
  KernelArguments::Rows rows(const char* name, const at::Tensor& tensor, bool is_written = false);

  void run(const Plan& plan, int64_t workgroups);

  // One workgroup for each tile of rows of each head, in as many grids as that takes.
  void run_on_tiles(const Plan& plan);

  KernelArguments arguments{};

 private:
  KernelArguments::PerBatch per_batch(const char* name, const at::Tensor& tensor);

  const Problem& problem_;
  c10::SmallVector<at::Tensor, 5> owned_;
  c10::SmallVector<LaunchTensor, 12> tensors_;
};

LaunchTensor launch_tensor(const char* name, const at::Tensor& tensor, bool is_written = false);

// The problem with its per-batch tensors as kernels read them: int32 or int64, on the GPU.
Problem with_readable_lengths(Problem problem);

}  // namespace sdpa_rocm
