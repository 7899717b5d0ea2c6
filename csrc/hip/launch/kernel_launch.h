// The launches of the generated kernels of one pass.
#pragma once

#include "arguments.h"

namespace sdpa_rocm {

class KernelLaunch : public LaunchArguments {
 public:
  // Fills in the batch, and all that acts on the scores.
  explicit KernelLaunch(const Problem& problem);

  // Q, K and V. Whatever a kernel cannot read in place is copied.
  void add_inputs();
  // The same for kernels that take K and V as caches.
  void add_caches();
  // How the decode kernel divides the keys, and room for the splits' results.
  void add_splits(const Plan& decode, int64_t splits);
  // The same for packed queries, of which a kernel for chunks may take a part.
  void add_step(const Plan& decode, const Plan* chunks, const StepLimits& limits);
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

  // Each on the grid of its kind.
  void run(std::span<const std::shared_ptr<const Plan>> plans);

 private:
  void add_partials(const Plan& decode, int64_t records);

  void run(const Plan& plan);
  void decode(const Plan& plan);
  void combine(const Plan& plan);
  // This many workgroups for each head of each batch element, in as many grids as that takes.
  void run_on_heads(const Plan& plan, int64_t heads, int64_t workgroups, int64_t per_xcd);
  void run_on_bias(const Plan& plan);
  void pack_bias(const Plan& plan);
  void find_row_ends(const Plan& plan);
  void trim(const Plan& plan);
  void set_pairs(int64_t first, int64_t pairs, int64_t heads, int64_t per_xcd);

  const Problem& problem_;
};

// How many of an XCD's `groups` of heads start their tiles together, so that the short ones fill in
// behind the long ones. One group on every XCD has `tiles_of_one`, of `tiles` in all.
int64_t causal_groups_together(int64_t groups, int64_t tiles_of_one, int64_t tiles, int64_t units);

int64_t all_tiles(const Problem& problem, const Plan& plan);

}  // namespace sdpa_rocm
