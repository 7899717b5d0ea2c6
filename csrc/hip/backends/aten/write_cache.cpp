// `write_cache` on the CPU, and as the reference on a GPU, for which it waits for nothing.
#include <ATen/ops/arange.h>

#include "backends/backends.h"
#include "problem/per_batch.h"

namespace sdpa_rocm {
namespace {

at::Tensor as_stored(const Stored& stored) {
  const at::ScalarType type = stored.cache.scalar_type();
  const bool is_fp8 = c10::isFloat8Type(type);
  if (!is_fp8 && !stored.scale.defined()) return stored.rows;
  at::Tensor rows = stored.rows.to(c10::promoteTypes(stored.rows.scalar_type(), at::kFloat));
  if (stored.scale.defined()) rows = rows.div(stored.scale.reshape({-1, 1}));
  const double largest = type == at::kFloat8_e4m3fn ? 448 : 240;
  return (is_fp8 ? rows.clamp(-largest, largest) : rows).to(type);
}

at::Tensor as_bits(const at::Tensor& tensor) {
  return c10::isFloat8Type(tensor.scalar_type()) ? tensor.view(at::kByte) : tensor;
}

}  // namespace

void write_with_aten(const CacheWrite& write) {
  const int64_t page_size = write.key.cache.size(2), count = write.slot_count();
  const at::Tensor given = as_int64(write.slots, write.key.rows.device());
  const at::Tensor is_kept = given.ge(0).logical_and_(given.lt(count));
  // A skipped token repeats a kept one. If there is none, a slot gets what it already holds.
  const at::Tensor tokens =
      at::arange(given.size(0), given.options()).where(is_kept, is_kept.to(at::kByte).argmax());
  const at::Tensor slots = given.take(tokens).clamp_(0, count - 1);
  const c10::List<std::optional<at::Tensor>> places{slots.floor_divide(page_size),
                                                    slots.remainder(page_size)};
  for (const Stored* stored : {&write.key, &write.value}) {
    if (!stored->rows.defined()) continue;
    const at::Tensor cache = as_bits(stored->cache).transpose(1, 2);
    const at::Tensor rows = as_bits(as_stored(*stored)).index_select(0, tokens);
    cache.index_put_(places, rows.where(is_kept.any(), cache.index(places)));
  }
}

}  // namespace sdpa_rocm
