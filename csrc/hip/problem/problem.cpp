// What all three operators check, and the whole of `attention`'s validation.
#include <cmath>
#include <limits>

#include "call.h"
#include "per_batch.h"
#include "runtime/devices.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

void check_shapes(const Inputs& inputs) {
  const auto check_rank = [](const char* name, const at::Tensor& tensor, const char* shape) {
    TORCH_CHECK(tensor.dim() == 4, "sdpa_rocm: ", name, " must have the 4 dimensions ", shape,
                ", got shape ", tensor.sizes());
  };
  check_rank("query", inputs[0], "[B, Hq, Sq, D]");
  check_rank("key", inputs[1], "[B, Hk, Sk, D]");
  check_rank("value", inputs[2], "[B, Hk, Sk, Dv]");

  const auto query = inputs[0].get().sizes(), key = inputs[1].get().sizes();
  const auto value = inputs[2].get().sizes();
  TORCH_CHECK(key[0] == query[0] && key[3] == query[3], "sdpa_rocm: key must have shape [",
              query[0], ", Hk, Sk, ", query[3], "] to match query ", query, ", got ", key);
  TORCH_CHECK(value.slice(0, 3) == key.slice(0, 3), "sdpa_rocm: value must have shape [", key[0],
              ", ", key[1], ", ", key[2], ", Dv] to match key ", key, ", got ", value);
}

void check_heads(at::IntArrayRef query, at::IntArrayRef key) {
  TORCH_CHECK(query[3] > 0, "sdpa_rocm: query must have a head dimension of at least 1, got shape ",
              query);
  TORCH_CHECK(query[1] == 0 || (key[1] > 0 && query[1] % key[1] == 0),
              "sdpa_rocm: the heads of query must be a multiple of the heads of key, got ",
              query[1], " and ", key[1]);
}

at::Tensor checked_bias(const at::Tensor& bias, const at::Tensor& query, int64_t keys) {
  if (!bias.defined()) return {};
  check_same_device("bias", bias, query);
  const at::ScalarType type = bias.scalar_type();
  TORCH_CHECK(type == query.scalar_type() || type == at::kFloat || type == at::kBool,
              "sdpa_rocm: bias must be bool, float32 or the query's ",
              dtype_name(query.scalar_type()), ", got ", dtype_name(type));

  const int64_t scores[] = {query.size(0), query.size(1), query.size(2), keys};
  bool broadcasts = bias.dim() <= 4;
  for (int64_t back = 1; broadcasts && back <= bias.dim(); ++back) {
    broadcasts = bias.size(-back) == 1 || bias.size(-back) == scores[4 - back];
  }
  TORCH_CHECK(broadcasts,
              "sdpa_rocm: bias must broadcast to [B, Hq, Sq, Sk] = ", at::IntArrayRef(scores),
              ", got shape ", bias.sizes());
  return bias.expand(scores);
}

// The operators without `is_causal` are causal, and those without `alignment` are bottom-right.
Band checked_band(const Call& call, int64_t queries, int64_t keys) {
  const auto window = [&](Name name) {
    const auto size = call.get<int64_t>(name);
    TORCH_CHECK(size.value_or(0) >= 0, "sdpa_rocm: ", name.text,
                " must be at least 0, or None for no limit, got ", *size);
    return size;
  };
  const auto left = window("window_left"), right = window("window_right");
  const auto alignment =
      call.op() == &kAttention ? call.get<std::string_view>("alignment") : "bottom_right";
  const Band band{left, call.get<bool>("is_causal").value_or(true) ? 0 : right,
                  alignment == "bottom_right"};

  const bool is_banded = band.left || band.right;
  const bool has_offsets = call.tensor("diagonal_offsets").defined();
  if (alignment) {
    TORCH_CHECK(band.bottom_right || alignment == "top_left",
                "sdpa_rocm: alignment must be 'top_left', 'bottom_right' or None, got '",
                *alignment, "'");
    TORCH_CHECK(!has_offsets,
                "sdpa_rocm: alignment and diagonal_offsets both place the diagonal; give only one");
  } else if ((is_banded || call.tensor("alibi_slopes").defined()) && !has_offsets) {
    TORCH_CHECK(
        queries == keys,
        "sdpa_rocm: ", is_banded ? "a causal or windowed call" : "a call with alibi_slopes",
        " with Sq != Sk (", queries, " and ", keys,
        ") needs an alignment. alignment='top_left' lines the first query up with the first "
        "key, as PyTorch's is_causal does. alignment='bottom_right' lines the last query up "
        "with the last key, as decoding with a cache needs. Or give diagonal_offsets.");
  }
  return band;
}

void check_scoring(std::optional<double> scale, std::optional<double> softcap, bool is_double) {
  const char* precision = is_double ? "float64" : "float32";
  const auto is_finite = [&](double number) {
    return is_double ? std::isfinite(number)
                     : std::abs(number) <= std::numeric_limits<float>::max();
  };
  TORCH_CHECK(!scale || is_finite(*scale), "sdpa_rocm: scale must be finite in ", precision,
              ", got ", *scale);
  TORCH_CHECK(!softcap || (*softcap > 0 && is_finite(*softcap) && is_finite(1 / *softcap)),
              "sdpa_rocm: softcap must be positive and finite in ", precision,
              ", or None for no cap, got ", *softcap);
}

void check_dropout(double chance, const at::Tensor& seed, const at::Tensor& query) {
  TORCH_CHECK(chance >= 0 && chance < 1,
              "sdpa_rocm: dropout_p must be at least 0 and below 1, got ", chance);
  TORCH_CHECK(
      chance == 0 || seed.defined(),
      "sdpa_rocm: dropout_p above 0 needs a dropout_seed, got None. The Python wrappers draw one.");
  if (!seed.defined()) return;
  check_same_device("dropout_seed", seed, query);
  TORCH_CHECK(seed.scalar_type() == at::kLong && seed.numel() == 1,
              "sdpa_rocm: dropout_seed must be one int64, got ", dtype_name(seed.scalar_type()),
              " of shape ", seed.sizes());
}

at::Tensor checked_sinks(const at::Tensor& sinks, const at::Tensor& query) {
  if (!sinks.defined()) return {};
  check_same_device("sinks", sinks, query);
  const at::ScalarType type = sinks.scalar_type();
  TORCH_CHECK(
      (type == at::kFloat || type == query.scalar_type()) && sinks.sizes().equals({query.size(1)}),
      "sdpa_rocm: sinks must be float32 or the query's ", dtype_name(query.scalar_type()),
      ", of shape [", query.size(1), "], one per head; got ", dtype_name(type), " of shape ",
      sinks.sizes());
  return sinks;
}

int64_t sequences_in(const Call& call, const at::Tensor& query) {
  const at::Tensor& offsets = call.tensor("cu_seqlens_q");
  return offsets.defined() ? offsets.size(0) - 1 : query.size(0);
}

at::Tensor checked_slopes(const Call& call, const at::Tensor& query) {
  const at::Tensor& slopes = call.tensor("alibi_slopes");
  if (!slopes.defined()) return {};
  check_same_device("alibi_slopes", slopes, query);
  const int64_t heads = query.size(1);
  const int64_t sequences = sequences_in(call, query);
  TORCH_CHECK(slopes.scalar_type() == at::kFloat &&
                  (slopes.sizes().equals({heads}) || slopes.sizes().equals({sequences, heads})),
              "sdpa_rocm: alibi_slopes must be float32, of shape [", heads, "] or [", sequences,
              ", ", heads, "]; got ", dtype_name(slopes.scalar_type()), " of shape ",
              slopes.sizes());
  return slopes.numel() > 0 ? slopes : at::Tensor();  // A step with no sequence may have padding.
}

}  // namespace

Features features_of(const Call& call) {
  Features features;
  if (call.op() == &kPaged) features.push_back("pages");
  if (call.tensor("bias").defined()) features.push_back("bias");
  if (call.get<double>("dropout_p") > 0) features.push_back("dropout");
  if (call.get<double>("softcap")) features.push_back("softcap");
  if (call.tensor("sinks").defined()) features.push_back("sinks");
  if (call.tensor("alibi_slopes").defined()) features.push_back("alibi");
  return features;
}

Problem validate(const Call& call) {
  call.check_memory();
  if (call.op() == &kVarlen) return validate_packed(call);
  if (call.op() == &kPaged) return validate_paged(call);
  return validate_padded(call, {call.input(0), call.input(1), call.input(2)});
}

Problem validate_padded(const Call& call, const Inputs& inputs) {
  const at::Tensor &query = inputs[0], &key = inputs[1], &value = inputs[2];
  check_float_type("query", query, false);  // Else an unfit query would be blamed on the key.
  check_same_device("key", key, query);
  check_same_device("value", value, query);
  check_same_dtype("key", key, query);
  check_same_dtype("value", value, query);
  check_shapes(inputs);
  return validate_with_keys(call, inputs, key.size(2));
}

Problem validate_with_keys(const Call& call, const Inputs& inputs, int64_t keys) {
  const at::Tensor &query = inputs[0], &key = inputs[1], &value = inputs[2];
  const auto scale = call.get<double>("scale"), softcap = call.get<double>("softcap");
  const double dropout_p = call.get<double>("dropout_p").value_or(0);
  const Gpu* gpu = gpu_of(query.device());
  check_float_type("query", query, gpu);
  check_heads(query.sizes(), key.sizes());
  check_scoring(scale, softcap, query.scalar_type() == at::kDouble);
  check_dropout(dropout_p, call.tensor("dropout_seed"), query);

  const int64_t queries = query.size(2);
  const auto per_batch = [&](Name name, std::optional<int64_t> limit) {
    const at::Tensor& tensor = call.tensor(name);
    if (tensor.defined())
      check_per_batch(name.text, tensor, limit, sequences_in(call, query), query, gpu);
    return tensor;
  };
  // Not nested below: if a later initialiser throws, GCC 12 destroys a nested aggregate twice.
  Seqlens of_keys{keys, keys, per_batch("key_lengths", keys), per_batch("key_starts", keys)};
  Seqlens of_queries{queries, queries, per_batch("query_lengths", queries)};
  return Problem{
      .gpu = gpu,
      .query = query,
      .key = key,
      .value = value,
      .keys = std::move(of_keys),
      .queries = std::move(of_queries),
      .diagonal_offsets = per_batch("diagonal_offsets", std::nullopt),
      .bias = checked_bias(call.tensor("bias"), query, keys),
      .batch = query.size(0),
      .heads = query.size(1),
      .key_heads = key.size(1),
      .head_dim = query.size(3),
      .value_dim = value.size(3),
      .band = checked_band(call, queries, keys),
      .scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))),
      .softcap = softcap,
      .dropout_p = dropout_p,
      .dropout_seed = dropout_p > 0 ? call.tensor("dropout_seed") : at::Tensor(),
      .features = features_of(call),
      .sinks = checked_sinks(call.tensor("sinks"), query),
      .alibi_slopes = checked_slopes(call, query),
  };
}

}  // namespace sdpa_rocm
