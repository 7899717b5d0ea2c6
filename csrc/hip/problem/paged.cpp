// A call of `paged_attention`, as a causal problem whose keys lie in pages.
#include <ATen/Dispatch_v2.h>

#include <bit>
#include <utility>

#include "call.h"
#include "per_batch.h"
#include "runtime/settings.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

void check_caches(const at::Tensor& queries, const at::Tensor& key_cache,
                  const at::Tensor& value_cache, const at::Tensor& table) {
  check_same_device("key_cache", key_cache, queries);
  check_same_device("value_cache", value_cache, queries);
  const at::ScalarType type = key_cache.scalar_type();
  TORCH_CHECK(
      type == queries.scalar_type() || type == at::kFloat8_e4m3fn || type == at::kFloat8_e4m3fnuz,
      "sdpa_rocm: key_cache must be float8_e4m3fn, float8_e4m3fnuz or the query's ",
      dtype_name(queries.scalar_type()), ", got ", dtype_name(type));
  TORCH_CHECK(value_cache.scalar_type() == type,
              "sdpa_rocm: value_cache must have the dtype of key_cache, ", dtype_name(type),
              ", got ", dtype_name(value_cache.scalar_type()));

  const auto query = queries.sizes(), key = key_cache.sizes(), value = value_cache.sizes();
  TORCH_CHECK(query.size() == 4 && key.size() == 4 && value.size() == 4 && key[3] == query[3] &&
                  value.slice(0, 3) == key.slice(0, 3),
              "sdpa_rocm: query, key_cache and value_cache must have shapes [B, Hq, Sq, D], "
              "[pages, Hk, page_size, D] and [pages, Hk, page_size, Dv], got ",
              query, ", ", key, " and ", value);
  TORCH_CHECK(std::has_single_bit(static_cast<uint64_t>(key[2])),
              "sdpa_rocm: the page size, dimension 2 of key_cache, must be a power of two, got ",
              key[2]);
  TORCH_CHECK(table.dim() == 2 && table.size(0) == query[0],
              "sdpa_rocm: block_table must have shape [", query[0], ", max_pages], got ",
              table.sizes());
}

at::Tensor checked_scale(const Call& call, Name name, const Problem& problem) {
  const at::Tensor& scale = call.tensor(name);
  if (!scale.defined()) return {};
  check_same_device(name.text, scale, problem.query);
  TORCH_CHECK(scale.scalar_type() == at::kFloat &&
                  (scale.numel() == 1 || scale.sizes().equals({problem.key_heads})),
              "sdpa_rocm: ", name.text, " must be float32, with one element or of shape [",
              problem.key_heads, "], got ", dtype_name(scale.scalar_type()), " of shape ",
              scale.sizes());
  return scale;
}

template <typename Integer>
void check_visible_ids(const at::Tensor& table, const Problem& problem) {
  const auto on_host = [](const at::Tensor& lengths) {
    return lengths.defined() ? as_int64(lengths.cpu(), at::kCPU).contiguous() : lengths;
  };
  const at::Tensor key_lengths = on_host(problem.keys.lengths);
  const at::Tensor query_lengths = on_host(problem.queries.lengths);
  const Integer* ids = table.const_data_ptr<Integer>();
  const int64_t pages = problem.key.size(0), page_size = problem.key.size(2);
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    const int64_t length = key_lengths.const_data_ptr<int64_t>()[batch];
    const int64_t rows = query_lengths.defined() ? query_lengths.const_data_ptr<int64_t>()[batch]
                                                 : problem.queries.size;
    if (rows == 0) continue;
    // The first row's window reaches furthest back.
    const int64_t diagonal = std::max<int64_t>(length - rows, 0);
    const int64_t first_key = diagonal - std::min(diagonal, problem.band.left.value_or(diagonal));
    for (int64_t entry = first_key / page_size; entry * page_size < length; ++entry) {
      const auto id = +ids[batch * table.stride(0) + entry * table.stride(1)];
      TORCH_CHECK(std::cmp_greater_equal(id, 0) && std::cmp_less(id, pages),
                  "sdpa_rocm: block_table[", batch, ", ", entry,
                  "] must be at least 0 and below the ", pages, " pages of key_cache, got ", id);
    }
  }
}

// Only the entries that a row can see count, so the host must be able to read the lengths too.
void check_page_ids(const at::Tensor& table, const Problem& problem) {
  check_integers("block_table", table, std::nullopt, problem.query, problem.gpu);
  const auto in_gpu_memory = [&](const at::Tensor& tensor) {
    return problem.gpu && tensor.defined() && tensor.device() == problem.query.device();
  };
  const bool needs_gpu = in_gpu_memory(table) || in_gpu_memory(problem.keys.lengths) ||
                         in_gpu_memory(problem.queries.lengths);
  if (needs_gpu && !is_on(kCheckLengthsSetting)) return;
  AT_DISPATCH_V2(table.scalar_type(), "check_page_ids",
                 AT_WRAP([&] { check_visible_ids<scalar_t>(table.cpu(), problem); }),
                 AT_EXPAND(AT_INTEGRAL_TYPES_V2));
}

}  // namespace

Problem validate_paged(const Call& call) {
  const at::Tensor &query = call.input(0), &key = call.input(1), &value = call.input(2);
  const at::Tensor& table = call.tensor("block_table");
  check_caches(query, key, value, table);
  Problem problem = validate_with_keys(call, {query, key, value}, table.size(1) * key.size(2));
  check_page_ids(table, problem);
  problem.keys.paging = Paging{table, checked_scale(call, "key_scale", problem),
                               checked_scale(call, "value_scale", problem)};
  return problem;
}

}  // namespace sdpa_rocm
