// `write_cache` on a GPU: one launch for the keys and the values.
#include "backends/backends.h"
#include "launch/arguments.h"
#include "problem/call.h"

namespace sdpa_rocm {

void write_with_kernel(const CacheWrite& write, const Choice& choice) {
  const auto plan = plans_for(*write.gpu, choice).front();
  const auto& [gpu, key, value, slots] = write;
  LaunchArguments launch(*gpu, key.rows.device());
  kernel::Arguments& arguments = launch.arguments;
  const at::Tensor key_cache = aligned_cache(key.cache), value_cache = aligned_cache(value.cache);
  arguments.key = launch.readable_rows("key", as_one_element(key.rows));
  arguments.key_cache = launch.cache("key_cache", key_cache, true);
  arguments.key_scale = launch.head_scale("key_scale", key.scale);
  if (plan->spec.value_dim > 0) {
    arguments.value = launch.readable_rows("value", as_one_element(value.rows));
    arguments.value_cache = launch.cache("value_cache", value_cache, true);
    arguments.value_scale = launch.head_scale("value_scale", value.scale);
  }
  const int64_t tokens = key.rows.size(0), heads = key.rows.size(1);
  arguments.slots = {launch.per_batch("slots", slots), i32(tokens), i32(heads), pool_of(key.cache)};
  launch.launch(*plan, (tokens * heads + plan->shape.tile_rows - 1) / plan->shape.tile_rows);

  if (!key_cache.is_same(key.cache)) key.cache.copy_(key_cache);
  if (!value_cache.is_same(value.cache)) value.cache.copy_(value_cache);
}

}  // namespace sdpa_rocm
