// Paged caches, as `paged_attention` reads and `write_cache` writes them.
#pragma once

#include "problem.h"

namespace sdpa_rocm {

// Their devices, their dtypes and their page size. `like` is the query, or the key to be stored.
void check_caches(const at::Tensor& key_cache, const at::Tensor& value_cache, const char* like_name,
                  const at::Tensor& like);
void check_cache_scale(const char* name, const at::Tensor& scale, const at::Tensor& key_cache);

// Keys or values on their way into a cache. All are undefined for the values that MLA lacks.
struct Stored {
  at::Tensor rows;  // [T, Hk, D]
  at::Tensor cache, scale;
};

struct CacheWrite {
  const Gpu* gpu;  // null on the CPU
  Stored key, value;
  at::Tensor slots;

  int64_t slot_count() const { return key.cache.size(0) * key.cache.size(2); }
};

// Throws, naming the argument, unless the contract allows the write.
CacheWrite validate_write(Stored key, Stored value, at::Tensor slots);

}  // namespace sdpa_rocm
