// The launches of generated kernels: their arguments, and the tensors that those point into.
#pragma once

#include "kernel_arguments.h"  // setup.py makes it from kernels/arguments.py
#include "plan.h"

namespace sdpa_rocm {

// The selector has bounded what goes through this.
inline int32_t i32(int64_t value) { return static_cast<int32_t>(value); }

class KernelLaunch {
 public:
  // Fills in the batch, and all that acts on the scores.
  explicit KernelLaunch(const Problem& problem);
  KernelLaunch(const KernelLaunch&) = delete;

  // Q, K and V. Whatever a kernel cannot read in place is copied.
  void add_inputs();
  // The same for the decode kernels, which take K and V as caches; and room for the splits'
  // results.
  void add_caches(const Plan& plan, int64_t splits);
  void add_results(const Results& results);
  void add_backward(const Backward& backward);
  // Makes room for what the portable backward kernels hand each other.
  void add_lse_delta();
  // What a one-pass kernel takes in its place, and room for the flags of `writer`.
  void add_one_pass(const Plan& writer, const at::Tensor& shifts, const at::Tensor& deltas,
                    const at::Tensor& dq_accum);
  // Returns where they are written: elsewhere, for one whose rows lie too far apart.
  Gradients add_gradients(const Gradients& gradients);
  // Makes room for the order of the sequences, and for the queue of `main` if it has one.
  void add_schedule(const Plan& main, bool ranks);

  // These note a tensor, which must outlive the launches.
  const void* pointer(const char* name, const at::Tensor& tensor, bool is_written = false);
  kernel::Rows rows(const char* name, const at::Tensor& tensor, bool is_written = false);
  kernel::RowValues row_values(const char* name, const at::Tensor& tensor, bool is_written = false);

  // Each on the grid of its kind.
  void run(std::span<const std::shared_ptr<const Plan>> plans);

  kernel::Arguments arguments{};

 private:
  const void* workspace(const char* name, at::IntArrayRef sizes, at::ScalarType type);
  void add_paging(const Paging& paging);
  kernel::Cache readable_cache(const char* name, const at::Tensor& tensor);
  kernel::Rows readable_rows(const char* name, const at::Tensor& tensor);
  kernel::PerBatch per_batch(const char* name, const at::Tensor& tensor);

  void run(const Plan& plan);
  // This many workgroups for each head of each batch element, in as many grids as that takes.
  void run_on_heads(const Plan& plan, int64_t heads, int64_t workgroups, int64_t per_xcd);
  void run_on_bias(const Plan& plan);
  void pack_bias(const Plan& plan);
  void find_row_ends(const Plan& plan);
  void trim(const Plan& plan);
  void set_pairs(int64_t first, int64_t pairs, int64_t heads, int64_t per_xcd);
  void reserve_scratch(const Plan& plan, int64_t workgroups);
  void launch(const Plan& plan, int64_t workgroups);

  const Problem& problem_;
  int64_t scratch_bytes_ = 0;
  c10::SmallVector<at::Tensor, 8> owned_;
  c10::SmallVector<LaunchTensor, 24> tensors_;
};

// How many of an XCD's `groups` of heads start their tiles together, so that the short ones fill in
// behind the long ones. One group on every XCD has `tiles_of_one`, of `tiles` in all.
int64_t causal_groups_together(int64_t groups, int64_t tiles_of_one, int64_t tiles, int64_t units);

int64_t all_tiles(const Problem& problem, const Plan& plan);

// The tensor itself if the kernels can write to it, else an empty one of its shape.
at::Tensor writable(const at::Tensor& tensor);

LaunchTensor launch_tensor(const char* name, const at::Tensor& tensor, bool is_written = false);

// The problem with its per-batch tensors as kernels read them: int32 or int64, on the GPU.
Problem with_readable_lengths(Problem problem);

}  // namespace sdpa_rocm
