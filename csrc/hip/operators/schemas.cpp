#include <torch/library.h>

#include <string>

namespace {

const std::string kAttentionArguments =
    "Tensor query, Tensor key, Tensor value, Tensor? key_lengths=None, Tensor? query_lengths=None, "
    "Tensor? key_starts=None, Tensor? diagonal_offsets=None, Tensor? bias=None, "
    "bool is_causal=False, str? alignment=None, SymInt? window_left=None, "
    "SymInt? window_right=None, float? scale=None, float? softcap=None, float dropout_p=0.0, "
    "Tensor? dropout_seed=None";

}  // namespace

TORCH_LIBRARY(sdpa_rocm, library) {
  library.set_python_module("torch_sdpa_rocm.ops");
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
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, float? scale=None, "
      "bool enable_gqa=False, Tensor? key_lengths=None, Tensor? query_lengths=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY(_sdpa_rocm, library) {
  library.def(("explain(" + kAttentionArguments +
               ") -> (str backend, str[] kernels, str[] declined, str[] reasons)")
                  .c_str());
}
