#include "asm_launch.h"

#include <numbers>

#include "argument_layouts.h"

namespace sdpa_rocm {
namespace {

// Each workgroup takes one tile, and heads lie along x. When it pairs tiles, as AITER has it do,
// the kernel issues tensor loads with invalid descriptors under emulation.
constexpr uint32_t kGfx1250Order = 4;

// A causal gfx9 kernel pairs tile t with the last but t. These say how it walks and deals them.
constexpr uint32_t kSecondTileBackwards = 1;
constexpr uint32_t kPermuteTiles = 2;
constexpr uint32_t kPermuteTilesAndEightHeads = 4;
constexpr uint32_t kMostQueriesToPermuteHeads = 16384;

bool pairs_tiles(const AsmKernel& kernel) { return kernel.is_causal && kernel.has("pairs"); }

uint32_t order_of(const AsmFile& file, const AsmCall& call) {
  if (file.kernel.arguments == AsmArguments::Gfx1250Forward) return kGfx1250Order;
  if (file.needs_plain_order || !pairs_tiles(file.kernel)) return 0;
  const bool permutes_heads = call.heads % 8 == 0 && call.queries <= kMostQueriesToPermuteHeads;
  return kSecondTileBackwards | (permutes_heads ? kPermuteTilesAndEightHeads : kPermuteTiles);
}

// The kernels without groups do not check their tile's index, so this must be exact.
Grid grid_of(const AsmKernel& kernel, const AsmCall& call) {
  const uint32_t rows = kernel.tile_rows * (pairs_tiles(kernel) ? 2 : 1);
  const uint32_t tiles = (call.queries + rows - 1) / rows;
  if (kernel.is_grouped) return {call.heads, call.batch, tiles};
  if (kernel.has("heads_first")) return {call.heads, tiles, call.batch};
  return {tiles, call.heads, call.batch};
}

// The two layouts share the names of these fields.
template <typename Arguments>
Arguments common_arguments(const AsmFile& file, const AsmCall& call) {
  return {
      .output = call.output.data,
      .query = call.query.data,
      .key = call.key.data,
      .value = call.value.data,
      .logsumexp = call.logsumexp,
      .scale = call.scale,
      .queries = call.queries,
      .query_row = call.query.row,
      .query_tile = call.query.row * file.kernel.tile_rows,
      .query_head = call.query.head,
      .query_batch = call.query.batch,
      .heads_per_key_head = call.heads_per_key_head,
      .key_row = call.key.row,
      .key_head = call.key.head,
      .key_batch = call.key.batch,
      .order = order_of(file, call),
      .writes_logsumexp = 1,
      .keys = call.keys,
      .heads = call.heads,
      .value_row = call.value.row,
      .value_head = call.value.head,
      .value_batch = call.value.batch,
      .output_row = call.output.row,
      .output_head = call.output.head,
      .output_batch = call.output.batch,
      .logsumexp_head = call.logsumexp_head,
  };
}

}  // namespace

void launch_asm(const Gpu& gpu, const AsmFile& file, const AsmPlan& plan, const AsmCall& call,
                void* stream, std::span<const LaunchTensor> tensors) {
  const AsmKernel& kernel = file.kernel;
  const auto launch = [&](auto& arguments) {
    gpu.launch({.function = plan.function,
                .grid = grid_of(kernel, call),
                .threads = kernel.threads,
                .stream = stream,
                .argument_buffer = std::as_writable_bytes(std::span(&arguments, 1)),
                .tensors = tensors});
  };
  if (kernel.arguments == AsmArguments::Gfx1250Forward) {
    auto arguments = common_arguments<Gfx1250ForwardArguments>(file, call);
    arguments.sinks = call.sinks;
    return launch(arguments);
  }
  auto arguments = common_arguments<Gfx9ForwardArguments>(file, call);
  arguments.head_dim = kernel.head_dim;
  arguments.value_dim = kernel.value_dim;
  arguments.query_sums = call.groups.query_sums;
  arguments.key_sums = call.groups.key_sums;
  arguments.query_starts = call.groups.query_starts;
  arguments.key_starts = call.groups.key_starts;
  launch(arguments);
}

void launch_asm(const Gpu& gpu, const AsmFile& file, const AsmPlan& plan,
                const AsmBackwardCall& call, void* stream, std::span<const LaunchTensor> tensors) {
  const AsmKernel& kernel = file.kernel;
  BackwardArguments arguments{
      .accumulator = call.accumulator,
      .grad_key = call.grad_key.data,
      .grad_value = call.grad_value.data,
      .query = call.query.data,
      .key = call.key.data,
      .value = call.value.data,
      .grad_output = call.grad_output.data,
      .shifts = call.shifts,
      .deltas = call.deltas,
      .scale = call.scale,
      .log2_e = std::numbers::log2e_v<float>,
      .queries = call.queries,
      .key_tile = call.key.row * kernel.tile_rows,
      .query_head = call.query.head,
      .query_batch = call.query.batch,
      .query_row = call.query.row,
      .heads_per_key_head = call.heads_per_key_head,
      .key_head = call.key.head,
      .key_batch = call.key.batch,
      .key_row = call.key.row,
      .grad_key_row = call.grad_key.row,
      .keys = call.keys,
      .head_dim = kernel.head_dim,
      .value_dim = kernel.value_dim,
      .heads = call.heads,
      .value_head = call.value.head,
      .value_batch = call.value.batch,
      .value_row = call.value.row,
      .grad_output_head = call.grad_output.head,
      .grad_output_batch = call.grad_output.batch,
      .grad_output_row = call.grad_output.row,
      .grad_key_head = call.grad_key.head,
      .grad_key_batch = call.grad_key.batch,
      .grad_value_head = call.grad_value.head,
      .grad_value_batch = call.grad_value.batch,
      .grad_value_row = call.grad_value.row,
      .deltas_head = call.deltas_head,
      .query_sums = call.groups.query_sums,
      .key_sums = call.groups.key_sums,
      .query_starts = call.groups.query_starts,
      .key_starts = call.groups.key_starts,
      .most_queries = call.queries,
  };
  const uint32_t keys = kernel.tile_rows * (pairs_tiles(kernel) ? 2 : 1);
  gpu.launch({.function = plan.function,
              .grid = {(call.keys + keys - 1) / keys, call.heads, call.batch},
              .threads = kernel.threads,
              .stream = stream,
              .argument_buffer = std::as_writable_bytes(std::span(&arguments, 1)),
              .tensors = tensors});
}

}  // namespace sdpa_rocm
