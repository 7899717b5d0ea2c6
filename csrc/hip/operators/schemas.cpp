#include <torch/library.h>

#include "problem/memory_checks.h"
#include "problem/problem.h"

namespace sdpa_rocm {
namespace {

void define(torch::Library& library, const Operator& op, std::string_view suffix,
            std::string_view before, std::string_view after, std::string_view results) {
  std::vector tags{at::Tag::pt2_compliant_tag};
  // The layout of the query decides that of the output or gradient, so a compiler must keep it.
  if (&op != &kVarlen || suffix == "_backward") tags.push_back(at::Tag::needs_exact_strides);
  library.def(
      c10::str(op.name, suffix, "(", before, op.parameters, after, ") -> (", results, ")").c_str(),
      std::as_const(tags));
}

void check_one(std::string_view name, const at::Tensor& tensor) {
  check_memory(std::string(name).c_str(), tensor);
}

}  // namespace

TORCH_LIBRARY(sdpa_rocm, library) {
  library.set_python_module("torch_sdpa_rocm._registration.fakes");
  for (const Operator* op : kOperators)
    define(library, *op, "", "", "", "Tensor output, Tensor logsumexp");
  for (const Operator* op : {&kAttention, &kPaged})
    define(library, *op, ".out", "", ", *, Tensor(a!) output, Tensor(b!) logsumexp", "");
  library.def(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, float? scale=None, "
      "bool enable_gqa=False, Tensor? key_lengths=None, Tensor? query_lengths=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY(_sdpa_rocm, library) {
  for (const Operator* op : {&kAttention, &kVarlen}) {
    // Autograd calls this in the public operator's place, where backward wants a residual.
    define(library, *op, "_forward", "", "", "Tensor output, Tensor logsumexp, Tensor residual");
    // `wanted` and the results are for query, key, value, bias and sinks. One that is not wanted is
    // empty.
    define(library, *op, "_backward",
           "Tensor? grad_output, Tensor? grad_logsumexp, Tensor output, Tensor logsumexp, "
           "bool[5] wanted, ",
           ", Tensor? residual=None", "Tensor, Tensor, Tensor, Tensor, Tensor");
  }
  for (const Operator* op : kOperators) {  // They return a Report.
    define(library, *op, "_explain", "", ", *, bool[]? wanted=None, bool every_choice=False",
           "str, str, str[], str[], str[], str, int[], str");
  }
  // Whether a call of PyTorch's on jagged tensors comes to us. `refusal` is what Python has found.
  define(library, kVarlen, "_is_routed", "", ", *, str? refusal=None", "bool");
  // Tells the recorder of a call that compiled code leaves to PyTorch.
  library.def("note_stock(Tensor query, str call, SymInt[] sizes, str reason) -> ()");
  // For the kernels that are written in Python. It takes the tensor as it is, under any transform.
  library.def("check_memory(str name, Tensor tensor) -> ()", TORCH_FN(check_one));
  library.impl("check_memory", c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
               TORCH_FN(check_one));
}

}  // namespace sdpa_rocm
