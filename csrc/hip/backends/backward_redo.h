// The portable kernels that follow a one-pass backward kernel. They return at once unless the
// grades say that it could not serve these inputs (kernels/one_pass.py).
#pragma once

#include "kernel_launch.h"

namespace sdpa_rocm {

class BackwardRedo {
 public:
  explicit BackwardRedo(const Problem& problem)
      : for_query_(plan_for(*problem.gpu, kernel_spec(problem, "backward_redo_query"))),
        for_keys_(plan_for(*problem.gpu, kernel_spec(problem, "backward_redo_keys"))) {}

  // `launch` has the inputs, the gradients, the grades and room for the terms.
  void run(KernelLaunch& launch) const {
    launch.run_over_tiles(*for_query_, /*of_keys=*/false);
    launch.run_over_tiles(*for_keys_, /*of_keys=*/true);
  }

 private:
  std::shared_ptr<const Plan> for_query_, for_keys_;
};

}  // namespace sdpa_rocm
