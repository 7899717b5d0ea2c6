#include "results.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "call.h"
#include "overlap.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

void check_buffer(const char* name, const at::Tensor& buffer, at::IntArrayRef shape,
                  const Call& call) {
  check_same_device(name, buffer, call.input(0));
  TORCH_CHECK(buffer.sizes() == shape, "sdpa_rocm: ", name, " must have shape ", shape, ", got ",
              buffer.sizes());
  TORCH_CHECK(!overlaps_itself(buffer), "sdpa_rocm: ", name,
              " must not overlap itself, got strides ", buffer.strides(), " for shape ", shape);

  for (size_t index = 0; !call.parameters[index].is_out(); ++index) {
    const at::Tensor& input = Call::as_tensor(call.arguments[index]);
    TORCH_CHECK(!input.defined() || !overlap(buffer, input), "sdpa_rocm: ", name,
                " must not share memory with ", call.parameters[index].name());
  }
}

}  // namespace

std::array<int64_t, 4> dense_strides(const Problem& problem, const at::Tensor& like,
                                     int64_t columns) {
  const int64_t heads = std::max<int64_t>(like.size(1), 1);
  const int64_t rows = std::max<int64_t>(like.size(2), 1);
  const int64_t width = std::max<int64_t>(columns, 1);
  const bool is_bshd = problem.queries.is_packed() || like.stride(1) < like.stride(2);
  return {heads * rows * width, is_bshd ? width : rows * width, is_bshd ? heads * width : width, 1};
}

at::Tensor allocate_dense(const Problem& problem, const at::Tensor& like, int64_t columns) {
  return at::empty_strided({like.size(0), like.size(1), like.size(2), columns},
                           dense_strides(problem, like, columns), like.options());
}

at::Tensor allocate_output(const Problem& problem) {
  return allocate_dense(problem, problem.query, problem.value_dim);
}

Results allocate_results(const Problem& problem) {
  return {allocate_output(problem), at::empty({problem.batch, problem.heads, problem.queries.size},
                                              problem.query.options().dtype(at::kFloat))};
}

void check_results(const Call& call, const Problem& problem, const Results& results) {
  check_same_dtype("output", results.output, call.input(0));
  TORCH_CHECK(results.logsumexp.scalar_type() == at::kFloat,
              "sdpa_rocm: logsumexp must be float32 whatever the inputs are, got ",
              dtype_name(results.logsumexp.scalar_type()));
  const int64_t heads = problem.heads, rows = problem.queries.size, width = problem.value_dim;
  if (problem.queries.is_packed()) {
    check_buffer("output", results.output, {rows, heads, width}, call);
    check_buffer("logsumexp", results.logsumexp, {heads, rows}, call);
  } else {
    check_buffer("output", results.output, {problem.batch, heads, rows, width}, call);
    check_buffer("logsumexp", results.logsumexp, {problem.batch, heads, rows}, call);
  }
  TORCH_CHECK(!overlap(results.output, results.logsumexp),
              "sdpa_rocm: output must not share memory with logsumexp");
}

}  // namespace sdpa_rocm
