// Checks that several arguments share.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

namespace sdpa_rocm {

// As Python spells it: "float16", not "Half".
inline std::string dtype_name(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

inline bool wants_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && c10::GradMode::is_enabled();
}

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

inline void check_float_type(const char* name, const at::Tensor& tensor, bool is_on_gpu) {
  const at::ScalarType type = tensor.scalar_type();
  const bool is_common = type == at::kBFloat16 || type == at::kHalf || type == at::kFloat;
  TORCH_CHECK(is_common || (type == at::kDouble && !is_on_gpu), "sdpa_rocm: ", name,
              " must be bfloat16, float16 or float32 (or float64 on the CPU), got ",
              dtype_name(type));
}

inline void check_same_device(const char* name, const at::Tensor& tensor, const at::Tensor& query) {
  TORCH_CHECK(tensor.device() == query.device(), "sdpa_rocm: ", name,
              " must be on the query's device, ", query.device(), ", got ", tensor.device());
}

inline void check_same_dtype(const char* name, const at::Tensor& tensor, const at::Tensor& query) {
  TORCH_CHECK(tensor.scalar_type() == query.scalar_type(), "sdpa_rocm: ", name,
              " must have the query's dtype, ", dtype_name(query.scalar_type()), ", got ",
              dtype_name(tensor.scalar_type()));
}

}  // namespace sdpa_rocm
