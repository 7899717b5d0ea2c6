#include "dropout.h"

#include <ATen/ops/arange.h>

namespace sdpa_rocm {
namespace {

constexpr int64_t kWord = 0xffffffff;
constexpr int64_t kStep = 0x9e3779b9;
constexpr int64_t kFirstPlace = 0x194000;

// MurmurHash3's finaliser, of the low 32 bits of an int64.
at::Tensor mix(const at::Tensor& given) {
  at::Tensor word = given.bitwise_and(kWord);
  word.bitwise_xor_(word.bitwise_right_shift(16)).mul_(int64_t{0x85ebca6b}).bitwise_and_(kWord);
  word.bitwise_xor_(word.bitwise_right_shift(13)).mul_(int64_t{0xc2b2ae35}).bitwise_and_(kWord);
  return word.bitwise_xor_(word.bitwise_right_shift(16));
}

}  // namespace

at::Tensor kept_weights(const Problem& problem, const at::Tensor& sequences, const at::Tensor& rows,
                        const at::Tensor& keys) {
  if (problem.dropout_p == 0) return {};
  const at::Tensor low = problem.dropout_seed.reshape({}), high = low.bitwise_right_shift(32);
  const at::Tensor heads = at::arange(problem.heads, low.options()).view({-1, 1, 1});
  const at::Tensor row_key =
      mix(mix(sequences.add(1).mul_(kStep).add_(high)).add_(low.bitwise_and(kWord)));
  const at::Tensor column_key = mix(row_key.add(high));
  const at::Tensor down = mix(row_key.add(heads.mul(kStep)).add(rows.bitwise_right_shift(4)));
  const at::Tensor across = mix(column_key.add(keys.bitwise_right_shift(4)));
  const at::Tensor blocks = down.bitwise_or(1).mul(across.bitwise_or(1)).bitwise_right_shift_(8);
  const at::Tensor mixed = mix(at::arange(kFirstPlace, kFirstPlace + 256, low.options()));
  const at::Tensor factors = mixed.bitwise_right_shift(16).bitwise_or_(0x8001).mul_(256);
  const at::Tensor places = rows.bitwise_and(15).mul(16).add(keys.bitwise_and(15));
  blocks.mul_(factors.take(places)).add_(mixed.mul(1 << 24).add_(factors).take(places));
  return blocks.bitwise_and_(kWord).ge(int64_t{problem.dropout_threshold()});
}

}  // namespace sdpa_rocm
