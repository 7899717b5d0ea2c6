#include "caches.h"

#include "overlap.h"
#include "per_batch.h"
#include "runtime/devices.h"
#include "runtime/settings.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

void check_beside(const char* name, const at::Tensor& tensor, const char* like_name,
                  const at::Tensor& like) {
  TORCH_CHECK(!tensor.defined() || tensor.device() == like.device(), "sdpa_rocm: ", name,
              " must be on the ", like_name, "'s device, ", like.device(), ", got ",
              tensor.device());
}

void check_shapes(const Stored& key, const Stored& value, const at::Tensor& slots) {
  const auto rows = key.rows.sizes(), cache = key.cache.sizes();
  TORCH_CHECK(rows.size() == 3 && cache.size() == 4 && cache[1] == rows[1] && cache[3] == rows[2],
              "sdpa_rocm: key and key_cache must have shapes [T, Hk, D] and "
              "[pages, Hk, page_size, D], got ",
              rows, " and ", cache);
  TORCH_CHECK(slots.sizes().equals({rows[0]}), "sdpa_rocm: slots must have shape [", rows[0],
              "], one for each token, got ", slots.sizes());
  if (!value.rows.defined()) return;
  TORCH_CHECK(value.rows.dim() == 3 && value.rows.sizes().slice(0, 2) == rows.slice(0, 2) &&
                  value.cache.sizes().equals({cache[0], cache[1], cache[2], value.rows.size(2)}),
              "sdpa_rocm: value and value_cache must have shapes [", rows[0], ", ", rows[1],
              ", Dv] and [", cache[0], ", ", cache[1], ", ", cache[2], ", Dv], got ",
              value.rows.sizes(), " and ", value.cache.sizes());
}

void check_own_memory(const char* name, const at::Tensor& cache, const CacheWrite& write) {
  if (!cache.defined()) return;
  TORCH_CHECK(!overlaps_itself(cache), "sdpa_rocm: ", name,
              " must not overlap itself, got strides ", cache.strides(), " for shape ",
              cache.sizes());
  const std::pair<const char*, const at::Tensor&> inputs[] = {{"key", write.key.rows},
                                                              {"value", write.value.rows},
                                                              {"slots", write.slots},
                                                              {"key_scale", write.key.scale},
                                                              {"value_scale", write.value.scale}};
  for (const auto& [other, input] : inputs) {
    TORCH_CHECK(!input.defined() || !overlap(cache, input), "sdpa_rocm: ", name,
                " must not share memory with ", other);
  }
}

void check_slots(const CacheWrite& write) {
  check_beside("slots", write.slots.is_cpu() ? at::Tensor() : write.slots, "key", write.key.rows);
  check_integers("slots", write.slots, std::nullopt, write.key.rows, write.gpu);
  const bool in_gpu_memory = write.gpu && write.slots.device() == write.key.rows.device();
  if (in_gpu_memory && !is_on(kCheckLengthsSetting)) return;
  TORCH_CHECK(!in_gpu_memory || !write.gpu->is_capturing(current_stream(write.slots.device())),
              "sdpa_rocm: SDPA_ROCM_CHECK_LENGTHS=1 cannot read slots during graph capture; "
              "unset it");
  const at::Tensor host = as_int64(write.slots.cpu(), at::kCPU);
  const auto slots = host.accessor<int64_t, 1>();
  const int64_t count = write.slot_count();
  for (int64_t token = 0; token < slots.size(0); ++token) {
    TORCH_CHECK(slots[token] < count, "sdpa_rocm: slots[", token, "] must be below the ", count,
                " slots of key_cache, or negative to skip the token, got ", slots[token]);
  }
}

}  // namespace

void check_caches(const at::Tensor& key_cache, const at::Tensor& value_cache, const char* like_name,
                  const at::Tensor& like) {
  check_beside("key_cache", key_cache, like_name, like);
  check_beside("value_cache", value_cache, like_name, like);
  const at::ScalarType type = key_cache.scalar_type();
  TORCH_CHECK(
      type == like.scalar_type() || type == at::kFloat8_e4m3fn || type == at::kFloat8_e4m3fnuz,
      "sdpa_rocm: key_cache must be float8_e4m3fn, float8_e4m3fnuz or the ", like_name, "'s ",
      dtype_name(like.scalar_type()), ", got ", dtype_name(type));
  TORCH_CHECK(!value_cache.defined() || value_cache.scalar_type() == type,
              "sdpa_rocm: value_cache must have the dtype of key_cache, ", dtype_name(type),
              ", got ", dtype_name(value_cache.scalar_type()));
  TORCH_CHECK(key_cache.dim() != 4 || key_cache.size(2) > 0,
              "sdpa_rocm: the page size, dimension 2 of key_cache, must be at least 1, got shape ",
              key_cache.sizes());
}

void check_cache_scale(const char* name, const at::Tensor& scale, const at::Tensor& key_cache) {
  if (!scale.defined()) return;
  check_beside(name, scale, "cache", key_cache);
  const int64_t heads = key_cache.size(1);
  TORCH_CHECK(
      scale.scalar_type() == at::kFloat && (scale.numel() == 1 || scale.sizes().equals({heads})),
      "sdpa_rocm: ", name, " must be float32, with one element or of shape [", heads, "], got ",
      dtype_name(scale.scalar_type()), " of shape ", scale.sizes());
}

CacheWrite validate_write(Stored key, Stored value, at::Tensor slots) {
  const Gpu* gpu = gpu_of(key.rows.device());
  check_float_type("key", key.rows, gpu);
  TORCH_CHECK(value.rows.defined() == value.cache.defined(),
              "sdpa_rocm: give both value and value_cache, or for MLA neither; got only ",
              value.rows.defined() ? "value" : "value_cache");
  TORCH_CHECK(value.rows.defined() || !value.scale.defined(),
              "sdpa_rocm: value_scale needs a value, got None");
  check_beside("value", value.rows, "key", key.rows);
  TORCH_CHECK(!value.rows.defined() || value.rows.scalar_type() == key.rows.scalar_type(),
              "sdpa_rocm: value must have the key's dtype, ", dtype_name(key.rows.scalar_type()),
              ", got ", dtype_name(value.rows.scalar_type()));
  check_caches(key.cache, value.cache, "key", key.rows);
  check_shapes(key, value, slots);
  check_cache_scale("key_scale", key.scale, key.cache);
  check_cache_scale("value_scale", value.scale, key.cache);

  const CacheWrite write{gpu, std::move(key), std::move(value), std::move(slots)};
  check_own_memory("key_cache", write.key.cache, write);
  check_own_memory("value_cache", write.value.cache, write);
  TORCH_CHECK(!write.value.cache.defined() || !overlap(write.key.cache, write.value.cache),
              "sdpa_rocm: value_cache must not share memory with key_cache. For MLA, whose values "
              "are part of the keys, pass None for value and value_cache.");
  check_slots(write);
  return write;
}

}  // namespace sdpa_rocm
