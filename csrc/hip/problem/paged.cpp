// A call of `paged_attention`, as a causal problem whose keys lie in pages.
#include <ATen/Dispatch_v2.h>

#include <utility>

#include "caches.h"
#include "call.h"
#include "per_batch.h"
#include "runtime/settings.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

// Gives the number of sequences.
int64_t check_form(const Call& call) {
  const at::Tensor& offsets = call.tensor("cu_seqlens_q");
  const bool is_packed = offsets.defined();
  TORCH_CHECK(is_packed || call["max_seqlen_q"].isNone(),
              "sdpa_rocm: max_seqlen_q is for packed queries, and needs cu_seqlens_q");
  TORCH_CHECK(!is_packed || !call.tensor("query_lengths").defined(),
              "sdpa_rocm: cu_seqlens_q and query_lengths both give the queries' lengths; give "
              "only one");
  TORCH_CHECK(!is_packed || (offsets.dim() == 1 && offsets.numel() > 0),
              "sdpa_rocm: cu_seqlens_q must have shape [B + 1], got ", offsets.sizes());

  const auto query = call.input(0).sizes(), key = call.input(1).sizes();
  const auto value = call.input(2).sizes();
  TORCH_CHECK(query.size() == (is_packed ? 3 : 4) && key.size() == 4 && value.size() == 4 &&
                  key[3] == query.back() && value.slice(0, 3) == key.slice(0, 3),
              "sdpa_rocm: ", is_packed ? "with cu_seqlens_q, " : "",
              "query, key_cache and value_cache must have shapes ",
              is_packed ? "[T, Hq, D]" : "[B, Hq, Sq, D]",
              ", [pages, Hk, page_size, D] and [pages, Hk, page_size, Dv], got ", query, ", ", key,
              " and ", value);
  return is_packed ? offsets.size(0) - 1 : query[0];
}

void pack_queries(const Call& call, Problem& problem) {
  Seqlens& queries = problem.queries;
  TORCH_CHECK(queries.size <= std::numeric_limits<int32_t>::max(),
              "sdpa_rocm: a packed batch must have fewer than 2^31 tokens");
  queries.raw_offsets = call.tensor("cu_seqlens_q");
  queries.longest =
      std::min(call.get<int64_t>("max_seqlen_q").value_or(queries.size), queries.size);
  check_offsets("q", queries.raw_offsets, queries.longest, queries.size, problem);
}

template <typename Integer>
void check_visible_ids(const at::Tensor& table, const Problem& problem) {
  const auto on_host = [](const at::Tensor& lengths) {
    return lengths.defined() ? as_int64(lengths.cpu(), at::kCPU).contiguous() : lengths;
  };
  const at::Tensor key_lengths = on_host(problem.keys.lengths);
  const at::Tensor query_lengths = problem.queries.is_packed()
                                       ? on_host(problem.queries.raw_offsets).diff()
                                       : on_host(problem.queries.lengths);
  const Integer* ids = table.const_data_ptr<Integer>();
  const int64_t pages = problem.key.size(0), page_size = problem.key.size(2);
  for (int64_t batch = 0; batch < problem.sequences(); ++batch) {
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
                         in_gpu_memory(problem.queries.lengths) ||
                         in_gpu_memory(problem.queries.raw_offsets);
  if (needs_gpu && !is_on(kCheckLengthsSetting)) return;
  AT_DISPATCH_V2(table.scalar_type(), "check_page_ids",
                 AT_WRAP([&] { check_visible_ids<scalar_t>(table.cpu(), problem); }),
                 AT_EXPAND(AT_INTEGRAL_TYPES_V2));
}

}  // namespace

Problem validate_paged(const Call& call) {
  const at::Tensor &query = call.input(0), &key = call.input(1), &value = call.input(2);
  const at::Tensor& table = call.tensor("block_table");
  check_caches(key, value, "query", query);
  const int64_t sequences = check_form(call);
  TORCH_CHECK(table.dim() == 2 && table.size(0) == sequences,
              "sdpa_rocm: block_table must have shape [", sequences, ", max_pages], got ",
              table.sizes());
  const bool is_packed = query.dim() == 3;
  const at::Tensor rows = is_packed ? as_one_element(query) : query;
  Problem problem = validate_with_keys(call, {rows, key, value}, table.size(1) * key.size(2));
  if (is_packed) pack_queries(call, problem);
  check_page_ids(table, problem);
  const Paging paging{table, call.tensor("key_scale"), call.tensor("value_scale")};
  check_cache_scale("key_scale", paging.key_scale, key);
  check_cache_scale("value_scale", paging.value_scale, key);
  problem.keys.paging = paging;
  return problem;
}

}  // namespace sdpa_rocm
