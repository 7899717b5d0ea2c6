#include "problem.h"

#include <cmath>
#include <limits>

#include "memory_checks.h"
#include "per_batch.h"
#include "runtime/devices.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

void check_query_type(const Call& call, const Gpu* gpu) {
  const at::ScalarType type = call.query.scalar_type();
  const bool is_common = type == at::kBFloat16 || type == at::kHalf || type == at::kFloat;
  TORCH_CHECK(is_common || (type == at::kDouble && !gpu),
              "sdpa_rocm: query must be bfloat16, float16 or float32 (or float64 on the CPU), got ",
              dtype_name(type));
}

void check_shapes(const Call& call) {
  const auto check_rank = [](const char* name, const at::Tensor& tensor, const char* shape) {
    TORCH_CHECK(tensor.dim() == 4, "sdpa_rocm: ", name, " must have the 4 dimensions ", shape,
                ", got shape ", tensor.sizes());
  };
  check_rank("query", call.query, "[B, Hq, Sq, D]");
  check_rank("key", call.key, "[B, Hk, Sk, D]");
  check_rank("value", call.value, "[B, Hk, Sk, Dv]");

  const auto query = call.query.sizes();
  const auto key = call.key.sizes();
  const auto value = call.value.sizes();
  TORCH_CHECK(key[0] == query[0] && key[3] == query[3], "sdpa_rocm: key must have shape [",
              query[0], ", Hk, Sk, ", query[3], "] to match query ", query, ", got ", key);
  TORCH_CHECK(value.slice(0, 3) == key.slice(0, 3), "sdpa_rocm: value must have shape [", key[0],
              ", ", key[1], ", ", key[2], ", Dv] to match key ", key, ", got ", value);
}

void check_heads(const Call& call) {
  const auto query = call.query.sizes(), key = call.key.sizes();
  TORCH_CHECK(query[3] > 0, "sdpa_rocm: query must have a head dimension of at least 1, got shape ",
              query);
  TORCH_CHECK(query[1] == 0 || (key[1] > 0 && query[1] % key[1] == 0),
              "sdpa_rocm: the heads of query must be a multiple of the heads of key, got ",
              query[1], " and ", key[1]);
}

at::Tensor checked_bias(const Call& call) {
  if (!is_given(call.bias)) return {};
  const at::Tensor& bias = *call.bias;
  check_memory("bias", bias);
  check_same_device("bias", bias, call.query);
  const at::ScalarType type = bias.scalar_type();
  TORCH_CHECK(type == call.query.scalar_type() || type == at::kFloat || type == at::kBool,
              "sdpa_rocm: bias must be bool, float32 or the query's ",
              dtype_name(call.query.scalar_type()), ", got ", dtype_name(type));

  const int64_t scores[] = {call.query.size(0), call.query.size(1), call.query.size(2),
                            call.key.size(2)};
  bool broadcasts = bias.dim() <= 4;
  for (int64_t back = 1; broadcasts && back <= bias.dim(); ++back) {
    broadcasts = bias.size(-back) == 1 || bias.size(-back) == scores[4 - back];
  }
  TORCH_CHECK(broadcasts,
              "sdpa_rocm: bias must broadcast to [B, Hq, Sq, Sk] = ", at::IntArrayRef(scores),
              ", got shape ", bias.sizes());
  return bias.expand(scores);
}

Band checked_band(const Call& call) {
  const auto check_window = [](const char* name, std::optional<int64_t> window) {
    TORCH_CHECK(window.value_or(0) >= 0, "sdpa_rocm: ", name,
                " must be at least 0, or None for no limit, got ", *window);
  };
  check_window("window_left", call.window_left);
  check_window("window_right", call.window_right);
  const Band band{call.window_left, call.is_causal ? 0 : call.window_right,
                  call.alignment == "bottom_right"};

  if (call.alignment) {
    TORCH_CHECK(band.bottom_right || call.alignment == "top_left",
                "sdpa_rocm: alignment must be 'top_left', 'bottom_right' or None, got '",
                *call.alignment, "'");
    TORCH_CHECK(!is_given(call.diagonal_offsets),
                "sdpa_rocm: alignment and diagonal_offsets both place the diagonal; give only one");
  } else if ((band.left || band.right) && !is_given(call.diagonal_offsets)) {
    TORCH_CHECK(
        call.query.size(2) == call.key.size(2),
        "sdpa_rocm: a causal or windowed call with Sq != Sk (", call.query.size(2), " and ",
        call.key.size(2),
        ") needs an alignment. alignment='top_left' lines the first query up with the first "
        "key, as PyTorch's is_causal does. alignment='bottom_right' lines the last query up "
        "with the last key, as decoding with a cache needs. Or give diagonal_offsets.");
  }
  return band;
}

void check_scoring(const Call& call) {
  const bool is_double = call.query.scalar_type() == at::kDouble;
  const char* precision = is_double ? "float64" : "float32";
  const auto is_finite = [&](double number) {
    return is_double ? std::isfinite(number)
                     : std::abs(number) <= std::numeric_limits<float>::max();
  };
  TORCH_CHECK(!call.scale || is_finite(*call.scale), "sdpa_rocm: scale must be finite in ",
              precision, ", got ", *call.scale);
  TORCH_CHECK(!call.softcap ||
                  (*call.softcap > 0 && is_finite(*call.softcap) && is_finite(1 / *call.softcap)),
              "sdpa_rocm: softcap must be positive and finite in ", precision,
              ", or None for no cap, got ", *call.softcap);
}

void check_dropout(const Call& call) {
  TORCH_CHECK(call.dropout_p >= 0 && call.dropout_p < 1,
              "sdpa_rocm: dropout_p must be at least 0 and below 1, got ", call.dropout_p);
  TORCH_CHECK(
      call.dropout_p == 0 || is_given(call.dropout_seed),
      "sdpa_rocm: dropout_p above 0 needs a dropout_seed, got None. The Python wrappers draw one.");
  if (!is_given(call.dropout_seed)) return;
  const at::Tensor& seed = *call.dropout_seed;
  check_memory("dropout_seed", seed);
  check_same_device("dropout_seed", seed, call.query);
  TORCH_CHECK(seed.scalar_type() == at::kLong && seed.numel() == 1,
              "sdpa_rocm: dropout_seed must be one int64, got ", dtype_name(seed.scalar_type()),
              " of shape ", seed.sizes());
}

}  // namespace

Problem validate(const Call& call) {
  check_memory("query", call.query);
  check_memory("key", call.key);
  check_memory("value", call.value);
  check_query_type(call, nullptr);  // Else an unfit query would be blamed on the key.
  check_same_device("key", call.key, call.query);
  check_same_device("value", call.value, call.query);
  check_same_dtype("key", call.key, call.query);
  check_same_dtype("value", call.value, call.query);
  check_shapes(call);
  return validate_with_keys(call, call.key.size(2));
}

Problem validate_with_keys(const Call& call, int64_t keys) {
  const Gpu* gpu = gpu_of(call.query.device());
  check_query_type(call, gpu);
  check_heads(call);
  check_scoring(call);
  check_dropout(call);

  const auto query = call.query.sizes();
  const auto per_batch = [&](const char* name, const OptionalTensor& tensor,
                             std::optional<int64_t> limit) {
    if (!is_given(tensor)) return at::Tensor();
    check_memory(name, *tensor);
    check_per_batch(name, *tensor, limit, call.query, gpu);
    return *tensor;
  };
  return Problem{
      .gpu = gpu,
      .query = call.query,
      .key = call.key,
      .value = call.value,
      .key_lengths = per_batch("key_lengths", call.key_lengths, keys),
      .query_lengths = per_batch("query_lengths", call.query_lengths, query[2]),
      .key_starts = per_batch("key_starts", call.key_starts, keys),
      .diagonal_offsets = per_batch("diagonal_offsets", call.diagonal_offsets, std::nullopt),
      .bias = checked_bias(call),
      .batch = query[0],
      .heads = query[1],
      .key_heads = call.key.size(1),
      .queries = query[2],
      .keys = keys,
      .head_dim = query[3],
      .value_dim = call.value.size(3),
      .band = checked_band(call),
      .scale = call.scale.value_or(1 / std::sqrt(static_cast<double>(query[3]))),
      .softcap = call.softcap,
      .dropout_p = call.dropout_p,
      .dropout_seed = call.dropout_p > 0 ? *call.dropout_seed : at::Tensor(),
  };
}

}  // namespace sdpa_rocm
