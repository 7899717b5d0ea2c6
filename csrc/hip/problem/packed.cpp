// A call of `varlen_attention`, as a problem with one batch element that holds every sequence.
#include <ATen/ops/clamp.h>
#include <ATen/ops/full.h>

#include "call.h"
#include "per_batch.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

void check_shapes(const Call& call, const at::Tensor& of_queries, const at::Tensor& of_keys) {
  const auto query = call.input(0).sizes(), key = call.input(1).sizes();
  const auto value = call.input(2).sizes();
  TORCH_CHECK(query.size() == 3 && key.size() == 3 && value.size() == 3 && key[2] == query[2] &&
                  value.slice(0, 2) == key.slice(0, 2),
              "sdpa_rocm: query, key and value must have shapes [Tq, Hq, D], [Tk, Hk, D] and "
              "[Tk, Hk, Dv], got ",
              query, ", ", key, " and ", value);
  TORCH_CHECK(
      of_queries.dim() == 1 && of_queries.numel() > 0 && of_keys.sizes() == of_queries.sizes(),
      "sdpa_rocm: cu_seqlens_q and cu_seqlens_k must both have shape [B + 1], got ",
      of_queries.sizes(), " and ", of_keys.sizes());
}

Problem without_offsets(const Call& call) {
  check_shapes(call, call.tensor("cu_seqlens_q"), call.tensor("cu_seqlens_k"));
  const at::Tensor query = as_one_element(call.input(0)), key = as_one_element(call.input(1));
  const at::Tensor value = as_one_element(call.input(2));
  Problem problem = validate_padded(call, {query, key, value});
  Seqlens &queries = problem.queries, &keys = problem.keys;
  TORCH_CHECK(std::max(queries.size, keys.size) <= std::numeric_limits<int32_t>::max(),
              "sdpa_rocm: a packed batch must have fewer than 2^31 tokens");
  queries.longest = std::min(call["max_seqlen_q"].toInt(), queries.size);
  keys.longest = std::min(call["max_seqlen_k"].toInt(), keys.size);
  return problem;
}

}  // namespace

void check_offsets(const std::string& suffix, const at::Tensor& offsets, int64_t longest,
                   int64_t tokens, const Problem& problem) {
  const std::string name = "cu_seqlens_" + suffix;
  TORCH_CHECK(longest >= 0, "sdpa_rocm: max_seqlen_", suffix, " must be at least 0, got ", longest);
  if (!check_integers(name.c_str(), offsets, tokens, problem.query, problem.gpu)) return;
  const at::Tensor host = offsets.to(at::kCPU, at::kLong);
  const auto values = host.accessor<int64_t, 1>();
  for (int64_t index = 1; index < values.size(0); ++index) {
    const int64_t length = values[index] - values[index - 1];
    TORCH_CHECK(length >= 0, "sdpa_rocm: ", name, " must not decrease, got ", values[index - 1],
                " and then ", values[index], " at index ", index);
    TORCH_CHECK(length <= longest, "sdpa_rocm: max_seqlen_", suffix, " must be at least ", length,
                ", the length of sequence ", index - 1, ", got ", longest);
  }
}

at::Tensor partition(const at::Tensor& offsets, int64_t tokens, c10::Device device) {
  // Each operation is a launch, so the usual offsets take as few as can be.
  const at::Tensor table =
      at::full({offsets.size(0) + 2}, tokens, at::device(device).dtype(at::kInt));
  table[0].zero_();
  at::Tensor inner = table.slice(0, 1, -1);
  if (offsets.scalar_type() == at::kInt && offsets.device() == device) {
    at::clamp_out(inner, offsets, 0, tokens);
  } else {
    inner.copy_(as_int64(offsets, device).clamp(0, tokens));
  }
  return std::get<0>(table.cummax(0));
}

Problem validate_packed_shapes(const Call& call) {
  Problem problem = without_offsets(call);
  const at::Tensor& offsets = call.tensor("cu_seqlens_q");
  problem.queries.offsets = problem.keys.offsets = offsets.as_strided({offsets.size(0) + 2}, {0});
  return problem;
}

Problem validate_packed(const Call& call) {
  Problem problem = without_offsets(call);
  const at::Tensor &of_queries = call.tensor("cu_seqlens_q"),
                   &of_keys = call.tensor("cu_seqlens_k"), &query = problem.query;
  Seqlens &queries = problem.queries, &keys = problem.keys;
  check_offsets("q", of_queries, queries.longest, queries.size, problem);
  check_offsets("k", of_keys, keys.longest, keys.size, problem);

  const bool are_alike = of_queries.is_same(of_keys) && queries.size == keys.size;
  queries.offsets = partition(of_queries, queries.size, query.device());
  keys.offsets = are_alike ? queries.offsets : partition(of_keys, keys.size, query.device());
  return problem;
}

}  // namespace sdpa_rocm
