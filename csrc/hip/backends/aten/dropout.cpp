#include "dropout.h"

#include <ATen/ops/arange.h>

namespace sdpa_rocm {
namespace {

constexpr int64_t kWord = 0xffffffff;
constexpr int64_t kMultiplier = 0xd256d193;
constexpr int64_t kKeyStep = 0x9e3779b9;

// Philox2x32-10, on 32-bit words held in int64.
std::pair<at::Tensor, at::Tensor> philox(at::Tensor low, at::Tensor high, const at::Tensor& key) {
  for (int64_t round = 0; round < 10; ++round) {
    const at::Tensor product = low.mul(kMultiplier);
    low = product.bitwise_right_shift(32)
              .bitwise_xor(high)
              .bitwise_xor(key.add(round * kKeyStep))
              .bitwise_and_(kWord);
    high = product;  // Its upper half is cut off in the next round.
  }
  return {low, high.bitwise_and_(kWord)};
}

}  // namespace

at::Tensor kept_weights(const Problem& problem, const at::Tensor& sequences, const at::Tensor& rows,
                        const at::Tensor& keys) {
  if (problem.dropout_p == 0) return {};
  const at::Tensor seed = problem.dropout_seed.reshape({});
  const at::Tensor heads = at::arange(problem.heads, seed.options()).view({-1, 1, 1});
  const auto [low, high] = philox(heads, sequences, seed);
  const auto [key, salt] = philox(low, high, seed.bitwise_right_shift(32));
  const auto [even, odd] =
      philox(keys.bitwise_and(kWord - 1), rows.bitwise_and(kWord - 1).bitwise_xor(salt), key);
  const at::Tensor word = even.where(rows.bitwise_and(1).eq(0), odd);
  const at::Tensor swapped =
      word.bitwise_left_shift(16).bitwise_or_(word.bitwise_right_shift(16)).bitwise_and_(kWord);
  return word.where(keys.bitwise_and(1).eq(0), swapped).ge(int64_t{problem.dropout_threshold()});
}

}  // namespace sdpa_rocm
