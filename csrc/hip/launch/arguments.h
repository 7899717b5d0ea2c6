// The arguments of generated kernels, and the tensors that those point into.
#pragma once

#include "kernel_arguments.h"  // setup.py makes it from kernels/arguments.py
#include "plan.h"

namespace sdpa_rocm {

// The selector has bounded what goes through this.
inline int32_t i32(int64_t value) { return static_cast<int32_t>(value); }

class LaunchArguments {
 public:
  LaunchArguments(const Gpu& gpu, c10::Device device) : gpu_(gpu), device_(device) {}
  LaunchArguments(const LaunchArguments&) = delete;

  // These note a tensor, which must outlive the launches.
  const void* pointer(const char* name, const at::Tensor& tensor, bool is_written = false);
  kernel::Rows rows(const char* name, const at::Tensor& tensor, bool is_written = false);
  kernel::RowValues row_values(const char* name, const at::Tensor& tensor, bool is_written = false);
  kernel::HeadScale head_scale(const char* name, const at::Tensor& scale);
  // These keep it, or a copy if a kernel cannot read it in place.
  kernel::Rows readable_rows(const char* name, const at::Tensor& tensor);
  kernel::PerBatch per_batch(const char* name, const at::Tensor& tensor);
  kernel::Cache cache(const char* name, at::Tensor aligned, bool is_written = false);

  const void* workspace(const char* name, at::IntArrayRef sizes, at::ScalarType type);
  void launch(const Plan& plan, int64_t workgroups);

  kernel::Arguments arguments{};

 protected:
  void reserve_scratch(const Plan& plan, int64_t workgroups);

  c10::SmallVector<at::Tensor, 12> owned_;

 private:
  const Gpu& gpu_;
  const c10::Device device_;
  int64_t scratch_bytes_ = 0;
  c10::SmallVector<LaunchTensor, 24> tensors_;
};

// The tensor itself if the kernels can write to it, else an empty one of its shape.
at::Tensor writable(const at::Tensor& tensor);
// The cache itself if its rows are dense and aligned, else a copy.
at::Tensor aligned_cache(const at::Tensor& cache);
kernel::Pool pool_of(const at::Tensor& cache);

LaunchTensor launch_tensor(const char* name, const at::Tensor& tensor, bool is_written = false);

// The problem with its per-batch tensors as kernels read them: int32 or int64, on the GPU.
Problem with_readable_lengths(Problem problem);

}  // namespace sdpa_rocm
