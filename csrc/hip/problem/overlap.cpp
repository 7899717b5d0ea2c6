#include "overlap.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

namespace sdpa_rocm {
namespace {

constexpr int64_t kSearchSteps = 1 << 20;

// Up to `count` steps of `stride` each.
struct Axis {
  int64_t stride;
  int64_t count;
};

int64_t reach(std::span<const Axis> axes) {
  int64_t total = 0;
  for (const Axis& axis : axes) total += axis.stride * axis.count;
  return total;
}

// Longest strides first: in any regular layout that leaves one or two choices per axis.
bool search(std::span<const Axis> axes, int64_t target, int64_t& steps_left) {
  if (axes.empty()) return target == 0;
  int64_t divisor = 0;
  for (const Axis& axis : axes) divisor = std::gcd(divisor, axis.stride);
  if (target < 0 || target % divisor != 0) return false;

  const auto [stride, count] = axes.front();
  const auto rest = axes.subspan(1);
  const int64_t rest_reach = reach(rest);
  for (int64_t taken = std::min(count, target / stride);
       taken >= 0 && target - taken * stride <= rest_reach; --taken) {
    if (--steps_left < 0 || search(rest, target - taken * stride, steps_left)) return true;
  }
  return false;
}

bool can_sum_to(std::vector<Axis> axes, int64_t target) {
  std::erase_if(axes, [](const Axis& axis) { return axis.stride == 0 || axis.count == 0; });
  std::ranges::sort(axes, std::greater(), &Axis::stride);
  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    if (!merged.empty() && merged.back().stride == axis.stride) {
      merged.back().count += axis.count;
    } else {
      merged.push_back(axis);
    }
  }
  int64_t steps_left = kSearchSteps;
  return search(merged, target, steps_left);
}

// The axes that reach each of the tensor's bytes from its first.
std::vector<Axis> byte_axes(const at::TensorBase& tensor) {
  std::vector<Axis> axes{{1, tensor.element_size() - 1}};
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    axes.push_back({tensor.stride(dim) * tensor.element_size(), tensor.size(dim) - 1});
  }
  return axes;
}

}  // namespace

bool overlaps_itself(const at::TensorBase& tensor) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return false;
  // Two indices meet if a step forward along `dim` is undone by steps either way along later ones.
  std::vector<Axis> later;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    const Axis axis{tensor.stride(dim), tensor.size(dim) - 1};
    if (axis.count == 0) continue;
    std::vector<Axis> axes = later;
    axes.push_back({axis.stride, axis.count - 1});
    if (can_sum_to(axes, reach(later) / 2 - axis.stride)) return true;
    later.push_back({axis.stride, 2 * axis.count});
  }
  return false;
}

bool overlap(const at::TensorBase& first, const at::TensorBase& second) {
  if (first.numel() == 0 || second.numel() == 0 || first.device() != second.device()) return false;
  // Walk forward from the first byte of one tensor and backward from the last byte of the other.
  std::vector<Axis> axes = byte_axes(second);
  const int64_t distance = reinterpret_cast<intptr_t>(second.const_data_ptr()) + reach(axes) -
                           reinterpret_cast<intptr_t>(first.const_data_ptr());
  std::ranges::copy(byte_axes(first), std::back_inserter(axes));
  return distance >= 0 && distance <= reach(axes) && can_sum_to(std::move(axes), distance);
}

}  // namespace sdpa_rocm
