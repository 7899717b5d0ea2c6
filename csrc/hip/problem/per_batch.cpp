#include "per_batch.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/ops/empty.h>

#include <limits>
#include <utility>

#include "runtime/devices.h"
#include "runtime/settings.h"
#include "tensor_checks.h"

namespace sdpa_rocm {
namespace {

template <typename Integer>
void check_range(const char* name, const at::Tensor& host, int64_t limit) {
  const Integer* values = host.const_data_ptr<Integer>();
  for (int64_t index = 0; index < host.size(0); ++index) {
    const auto value = +values[index * host.stride(0)];  // + keeps int8 from printing as text
    TORCH_CHECK(std::cmp_greater_equal(value, 0) && std::cmp_less_equal(value, limit),
                "sdpa_rocm: ", name, "[", index, "] must lie in 0..", limit, ", got ", value);
  }
}

}  // namespace

void check_per_batch(const char* name, const at::Tensor& tensor, std::optional<int64_t> limit,
                     int64_t batch, const at::Tensor& query, const Gpu* gpu) {
  TORCH_CHECK(tensor.sizes().equals({batch}) || tensor.sizes().equals({batch, 1, 1, 1}),
              "sdpa_rocm: ", name, " must have shape [", batch, "] or [", batch,
              ", 1, 1, 1], one value per batch element, got ", tensor.sizes());
  check_integers(name, tensor, limit, query, gpu);
}

bool check_integers(const char* name, const at::Tensor& tensor, std::optional<int64_t> limit,
                    const at::Tensor& query, const Gpu* gpu) {
  TORCH_CHECK(c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), "sdpa_rocm: ", name,
              " must have an integer dtype, got ", dtype_name(tensor.scalar_type()));
  TORCH_CHECK(tensor.is_cpu() || tensor.device() == query.device(), "sdpa_rocm: ", name,
              " must be on the CPU or the query's device, ", query.device(), ", got ",
              tensor.device());

  const bool in_gpu_memory = gpu && tensor.device() == query.device();
  if (in_gpu_memory && !(limit && is_on(kCheckLengthsSetting))) return false;
  if (gpu && gpu->is_capturing(current_stream(query.device()))) {
    TORCH_CHECK(!in_gpu_memory, "sdpa_rocm: SDPA_ROCM_CHECK_LENGTHS=1 cannot read ", name,
                " during graph capture; unset it");
    TORCH_CHECK(false, "sdpa_rocm: ", name, " must be on ", query.device(),
                " during graph capture, got cpu: a replay would not see new values");
  }
  if (!limit) return false;
  AT_DISPATCH_V2(tensor.scalar_type(), "check_per_batch",
                 AT_WRAP([&] { check_range<scalar_t>(name, tensor.cpu(), *limit); }),
                 AT_EXPAND(AT_INTEGRAL_TYPES_V2));
  return true;
}

at::Tensor as_int64(const at::Tensor& tensor, c10::Device device) {
  at::Tensor values = (tensor.dim() == 4 ? tensor.flatten() : tensor).to(at::kLong);
  if (tensor.scalar_type() == at::kUInt64) {
    values = values.masked_fill(values.lt(0), std::numeric_limits<int64_t>::max());
  }
  if (values.device() == device) return values;
  // Pinned, so that the copy waits for nothing; our own, so that the caller may reuse theirs.
  const at::Tensor staged = at::empty(values.sizes(), values.options().pinned_memory(true));
  return staged.copy_(values).to(device, at::kLong, /*non_blocking=*/true);
}

}  // namespace sdpa_rocm
