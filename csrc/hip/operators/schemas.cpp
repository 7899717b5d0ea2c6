#include <torch/library.h>

#include <string>

namespace {

const std::string kAttentionArguments =
    "Tensor query, Tensor key, Tensor value, Tensor? key_lengths=None, Tensor? query_lengths=None, "
    "Tensor? key_starts=None, Tensor? diagonal_offsets=None, Tensor? bias=None, "
    "bool is_causal=False, str? alignment=None, SymInt? window_left=None, "
    "SymInt? window_right=None, float? scale=None, float? softcap=None, float dropout_p=0.0, "
    "Tensor? dropout_seed=None";

const std::string kVarlenArguments =
    "Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, bool is_causal=False, SymInt? window_left=None, "
    "SymInt? window_right=None, float? scale=None, float? softcap=None, float dropout_p=0.0, "
    "Tensor? dropout_seed=None";

// `wanted` and the results are for query, key, value and bias. One that is not wanted is empty.
std::string backward_schema(const std::string& name, const std::string& arguments) {
  return name +
         "_backward(Tensor? grad_output, Tensor? grad_logsumexp, Tensor output, "
         "Tensor logsumexp, bool[4] wanted, " +
         arguments + ", Tensor? residual=None) -> (Tensor, Tensor, Tensor, Tensor)";
}

// Autograd calls this in the public operator's place, where backward wants a residual.
std::string training_schema(const std::string& name, const std::string& arguments) {
  return name + "_forward(" + arguments + ") -> (Tensor output, Tensor logsumexp, Tensor residual)";
}

}  // namespace

TORCH_LIBRARY(sdpa_rocm, library) {
  library.set_python_module("torch_sdpa_rocm._fakes");
  // The layout of the query decides that of the output, so a compiler must not change it.
  const std::vector tags{at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides};
  library.def(
      ("attention(" + kAttentionArguments + ") -> (Tensor output, Tensor logsumexp)").c_str(),
      tags);
  library.def(("attention.out(" + kAttentionArguments +
               ", *, Tensor(a!) output, Tensor(b!) logsumexp) -> ()")
                  .c_str(),
              tags);
  library.def(
      ("varlen_attention(" + kVarlenArguments + ") -> (Tensor output, Tensor logsumexp)").c_str(),
      {at::Tag::pt2_compliant_tag});
  library.def(
      "paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
      "Tensor key_lengths, Tensor? query_lengths=None, Tensor? key_scale=None, "
      "Tensor? value_scale=None, SymInt? window_left=None, float? scale=None, "
      "float? softcap=None) -> (Tensor output, Tensor logsumexp)",
      tags);
  library.def(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, float? scale=None, "
      "bool enable_gqa=False, Tensor? key_lengths=None, Tensor? query_lengths=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY(_sdpa_rocm, library) {
  const std::vector tags{at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides};
  library.def(training_schema("attention", kAttentionArguments).c_str(), tags);
  library.def(training_schema("varlen_attention", kVarlenArguments).c_str(),
              {at::Tag::pt2_compliant_tag});
  library.def(backward_schema("attention", kAttentionArguments).c_str(), tags);
  library.def(backward_schema("varlen_attention", kVarlenArguments).c_str(), tags);
  library.def(("explain(" + kAttentionArguments +
               ") -> (str backend, str[] kernels, str[] declined, str[] reasons)")
                  .c_str());
}
