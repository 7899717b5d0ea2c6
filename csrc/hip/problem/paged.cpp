#include "paged.h"

#include <bit>

#include "per_batch.h"
#include "runtime/settings.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

void check_caches(const PagedCall& call) {
  check_same_device("key_cache", call.key_cache, call.query);
  check_same_device("value_cache", call.value_cache, call.query);
  const at::ScalarType type = call.key_cache.scalar_type();
  TORCH_CHECK(type == call.query.scalar_type() || type == at::kFloat8_e4m3fn ||
                  type == at::kFloat8_e4m3fnuz,
              "sdpa_rocm: key_cache must be float8_e4m3fn, float8_e4m3fnuz or the query's ",
              dtype_name(call.query.scalar_type()), ", got ", dtype_name(type));
  TORCH_CHECK(call.value_cache.scalar_type() == type,
              "sdpa_rocm: value_cache must have the dtype of key_cache, ", dtype_name(type),
              ", got ", dtype_name(call.value_cache.scalar_type()));

  const auto query = call.query.sizes(), key = call.key_cache.sizes(),
             value = call.value_cache.sizes();
  TORCH_CHECK(query.size() == 4 && key.size() == 4 && value.size() == 4 && key[3] == query[3] &&
                  value.slice(0, 3) == key.slice(0, 3),
              "sdpa_rocm: query, key_cache and value_cache must have shapes [B, Hq, Sq, D], "
              "[pages, Hk, page_size, D] and [pages, Hk, page_size, Dv], got ",
              query, ", ", key, " and ", value);
  TORCH_CHECK(std::has_single_bit(static_cast<uint64_t>(key[2])),
              "sdpa_rocm: the page size, dimension 2 of key_cache, must be a power of two, got ",
              key[2]);
  TORCH_CHECK(call.block_table.dim() == 2 && call.block_table.size(0) == query[0],
              "sdpa_rocm: block_table must have shape [", query[0], ", max_pages], got ",
              call.block_table.sizes());
}

at::Tensor checked_scale(const char* name, const OptionalTensor& scale, const Problem& problem) {
  if (!is_given(scale)) return {};
  check_same_device(name, *scale, problem.query);
  TORCH_CHECK(scale->scalar_type() == at::kFloat &&
                  (scale->numel() == 1 || scale->sizes().equals({problem.key_heads})),
              "sdpa_rocm: ", name, " must be float32, with one element or of shape [",
              problem.key_heads, "], got ", dtype_name(scale->scalar_type()), " of shape ",
              scale->sizes());
  return *scale;
}

// Which entries count depends on the lengths, so the host must be able to read both.
void check_page_ids(const PagedCall& call, const Problem& problem) {
  check_integers("block_table", call.block_table, std::nullopt, call.query, problem.gpu);
  const auto in_gpu_memory = [&](const at::Tensor& tensor) {
    return problem.gpu && tensor.device() == call.query.device();
  };
  if ((in_gpu_memory(call.block_table) || in_gpu_memory(call.key_lengths)) &&
      !check_lengths_setting.is_on()) {
    return;
  }
  const at::Tensor table = call.block_table.to(at::kCPU, at::kLong);
  const at::Tensor lengths = as_int64(call.key_lengths.cpu(), at::kCPU);
  const auto ids = table.accessor<int64_t, 2>();
  const int64_t pages = call.key_cache.size(0), page_size = call.key_cache.size(2);
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    const int64_t length = lengths.accessor<int64_t, 1>()[batch];
    for (int64_t entry = 0; entry * page_size < length; ++entry) {
      TORCH_CHECK(ids[batch][entry] >= 0 && ids[batch][entry] < pages, "sdpa_rocm: block_table[",
                  batch, ", ", entry, "] must be at least 0 and below the ", pages,
                  " pages of key_cache, got ", ids[batch][entry]);
    }
  }
}

}  // namespace

Problem validate(const PagedCall& call) {
  check_caches(call);
  const OptionalTensor none;
  const Call dense{call.query,
                   call.key_cache,
                   call.value_cache,
                   call.key_lengths,
                   call.query_lengths,
                   none,
                   none,
                   none,
                   /*is_causal=*/true,
                   "bottom_right",
                   call.window_left,
                   std::nullopt,
                   call.scale,
                   call.softcap,
                   /*dropout_p=*/0,
                   none};
  Problem problem = validate_with_keys(dense, call.block_table.size(1) * call.key_cache.size(2));
  check_page_ids(call, problem);
  problem.paging = Paging{call.block_table, checked_scale("key_scale", call.key_scale, problem),
                          checked_scale("value_scale", call.value_scale, problem)};
  return problem;
}

}  // namespace sdpa_rocm
