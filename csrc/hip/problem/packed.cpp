#include "packed.h"

#include <ATen/ops/constant_pad_nd.h>

#include "memory_checks.h"
#include "per_batch.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

void check_shapes(const PackedCall& call) {
  const auto query = call.query.sizes(), key = call.key.sizes(), value = call.value.sizes();
  TORCH_CHECK(query.size() == 3 && key.size() == 3 && value.size() == 3 && key[2] == query[2] &&
                  value.slice(0, 2) == key.slice(0, 2),
              "sdpa_rocm: query, key and value must have shapes [Tq, Hq, D], [Tk, Hk, D] and "
              "[Tk, Hk, Dv], got ",
              query, ", ", key, " and ", value);
  TORCH_CHECK(call.cu_seqlens_q.dim() == 1 && call.cu_seqlens_q.numel() > 0 &&
                  call.cu_seqlens_k.sizes() == call.cu_seqlens_q.sizes(),
              "sdpa_rocm: cu_seqlens_q and cu_seqlens_k must both have shape [B + 1], got ",
              call.cu_seqlens_q.sizes(), " and ", call.cu_seqlens_k.sizes());
}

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

// Whatever the offsets hold, the result divides all the tokens among the sequences.
at::Tensor partition(const at::Tensor& offsets, int64_t tokens, c10::Device device) {
  const at::Tensor from_zero =
      at::constant_pad_nd(as_int64(offsets, device).clamp(0, tokens), {1, 0}, 0);
  return at::constant_pad_nd(std::get<0>(from_zero.cummax(0)).to(at::kInt), {0, 1}, tokens);
}

}  // namespace

Problem validate(const PackedCall& call) {
  check_memory("query", call.query);
  check_memory("key", call.key);
  check_memory("value", call.value);
  check_memory("cu_seqlens_q", call.cu_seqlens_q);
  check_memory("cu_seqlens_k", call.cu_seqlens_k);
  check_shapes(call);
  const OptionalTensor none;
  Problem problem = validate(
      Call{as_one_element(call.query), as_one_element(call.key), as_one_element(call.value), none,
           none, none, none, none, call.is_causal, "bottom_right", call.window_left,
           call.window_right, call.scale, call.softcap, call.dropout_p, call.dropout_seed});
  TORCH_CHECK(std::max(problem.queries, problem.keys) <= std::numeric_limits<int32_t>::max(),
              "sdpa_rocm: a packed batch must have fewer than 2^31 tokens");
  check_offsets("q", call.cu_seqlens_q, call.max_seqlen_q, problem.queries, problem);
  check_offsets("k", call.cu_seqlens_k, call.max_seqlen_k, problem.keys, problem);

  const c10::Device device = problem.query.device();
  const bool are_alike =
      call.cu_seqlens_q.is_same(call.cu_seqlens_k) && problem.queries == problem.keys;
  problem.query_lengths = partition(call.cu_seqlens_q, problem.queries, device);
  problem.key_lengths =
      are_alike ? problem.query_lengths : partition(call.cu_seqlens_k, problem.keys, device);
  problem.packing =
      Packing{call.cu_seqlens_q.numel() + 1, std::min(call.max_seqlen_q, problem.queries),
              std::min(call.max_seqlen_k, problem.keys)};
  return problem;
}

}  // namespace sdpa_rocm
