// The decode kernels' arguments.
#include "decode.h"

#include <ATen/ops/empty.h>

#include <bit>

namespace sdpa_rocm {

void run_decode(const Problem& problem, const DecodeSchedule& schedule, KernelLaunch& launch) {
  const auto for_segments = plan_for(*problem.gpu, schedule.spec);
  const auto for_joining =
      schedule.segments > 1 ? plan_for(*problem.gpu, schedule.join_spec()) : nullptr;
  const int64_t rows = problem.batch * problem.heads * problem.queries;
  // As tile_width in kernels/tiles.py.
  const int64_t width = std::bit_ceil(std::max<uint64_t>(schedule.spec.value_dim, 32));

  at::Tensor partials;
  if (for_joining) {
    partials =
        at::empty({rows, schedule.segments, width + 4}, problem.query.options().dtype(at::kFloat));
  }
  launch.arguments.partials = {launch.pointer("the partial results", partials, true),
                               static_cast<int32_t>(schedule.segments)};
  launch.add_caches();
  launch.run_on_heads(*for_segments, problem.key_heads, schedule.tiles * schedule.segments);
  if (for_joining) launch.run(*for_joining, rows * width / for_joining->shape.tile_rows);
}

}  // namespace sdpa_rocm
