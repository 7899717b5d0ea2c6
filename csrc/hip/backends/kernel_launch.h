// What the launches of all generated kernels share.
#pragma once

#include "kernel_arguments.h"
#include "plan.h"
#include "problem/gradients.h"

namespace sdpa_rocm {

// Far below HIP's 2^32 threads per grid, and a bound on the scratch memory of a launch.
inline constexpr int64_t kWorkgroupsPerLaunch = 1 << 20;

// A launch's arguments, and the tensors that they point into.
class KernelLaunch {
 public:
  // Fills in the shape, the band, the packing and the per-batch tensors.
  explicit KernelLaunch(const Problem& problem);
  KernelLaunch(const KernelLaunch&) = delete;

  // Q, K, V, the bias, the scoring and dropout. Whatever a kernel cannot read in place is copied.
  void add_inputs();
  // The same for the decode kernels, which take K and V as caches.
  void add_caches();
  void add_backward(const Backward& backward);
  // Makes room for the row terms of the portable backward kernels.
  void add_terms();
  // Those of a one-pass kernel, and room for the grades of `writer`.
  void add_one_pass_terms(const Plan& writer, const at::Tensor& shifts, const at::Tensor& deltas);
  // Returns where they are written: elsewhere, for one whose rows lie too far apart.
  Gradients add_gradients(const Gradients& gradients);

  // These note a tensor, which must outlive the launch.
  void* pointer(const char* name, const at::Tensor& tensor, bool is_written = false);
  KernelArguments::Rows rows(const char* name, const at::Tensor& tensor, bool is_written = false);
  KernelArguments::RowValues row_values(const char* name, const at::Tensor& tensor,
                                        bool is_written = false);

  // Has the later launches take the longest sequences first, where that pays.
  void order_by_length();
  // Makes room for a queue, for the sequences' order, and for more counters, which it returns.
  int32_t* add_queue(bool has_order, int64_t counters = 0);
  // A kernel that starts early writes its scratch at once. So reserve that before launching the one
  // that it overlaps: memory allocated later may still be in use, or being filled, on the stream.
  void reserve_scratch(const Plan& plan, int64_t workgroups);
  // The run of (batch, head) pairs that the next launch covers.
  void set_slice(int64_t first, int64_t pairs, int64_t heads, int64_t per_die = 1);

  void run(const Plan& plan, int64_t workgroups, bool starts_early = false);

  // This many workgroups for each head of each batch element, in as many grids as that takes.
  void run_on_heads(const Plan& plan, int64_t heads, int64_t workgroups, int64_t per_die = 1);
  // One workgroup for each tile of rows, or of keys, of each head.
  void run_on_tiles(const Plan& plan, bool of_keys = false);
  // One workgroup for each compute unit, which strides over the tiles.
  void run_over_tiles(const Plan& plan, bool of_keys);
  // As many as are resident at once, or as there are tiles.
  int64_t workgroups_for_queue(const Plan& plan, bool of_keys = false) const;
  // Those take the tiles from `arguments.queue`, and start early.
  void run_from_queue(const Plan& plan, bool of_keys = false);

  KernelArguments arguments{};

 private:
  // As kernels/schedule.py counts them.
  int64_t tiles_per_head(const Plan& plan, bool of_keys) const;
  void add_scoring();
  void add_paging(const Paging& paging);
  KernelArguments::Cache readable_cache(const char* name, const at::Tensor& tensor);
  KernelArguments::Rows readable_rows(const char* name, const at::Tensor& tensor);
  KernelArguments::PerBatch per_batch(const char* name, const at::Tensor& tensor);

  const Problem& problem_;
  int64_t scratch_bytes_ = 0;
  c10::SmallVector<at::Tensor, 8> owned_;
  c10::SmallVector<LaunchTensor, 24> tensors_;
};

// The tensor itself if the kernels can write to it, else an empty one of its shape.
at::Tensor writable(const at::Tensor& tensor);

LaunchTensor launch_tensor(const char* name, const at::Tensor& tensor, bool is_written = false);

// The problem with its per-batch tensors as kernels read them: int32 or int64, on the GPU.
Problem with_readable_lengths(Problem problem);

}  // namespace sdpa_rocm
