#include "kernel_arguments.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <string_view>

namespace sdpa_rocm {
namespace {

struct Field {
  std::string_view name;
  size_t offset;
  size_t bytes;
};

#define FIELD(path) \
  Field { #path, offsetof(KernelArguments, path), sizeof(KernelArguments{}.path) }
#define PER_ROW(name) FIELD(name.data), FIELD(name.batch_stride), FIELD(name.head_stride)
#define STRIDED(name) PER_ROW(name), FIELD(name.row_stride)
#define CACHE(name) \
  FIELD(name.data), FIELD(name.page_stride), FIELD(name.head_stride), FIELD(name.row_stride)
#define HEAD_SCALE(name) FIELD(name.data), FIELD(name.stride), FIELD(name.is_given)
#define PER_BATCH(name) FIELD(name.data), FIELD(name.stride), FIELD(name.words)

constexpr Field kFields[] = {
    STRIDED(query),
    STRIDED(key),
    STRIDED(value),
    STRIDED(output),
    FIELD(logsumexp),
    FIELD(residual.data),
    FIELD(terms),
    FIELD(grades.data),
    FIELD(grades.count),
    CACHE(key_cache),
    CACHE(value_cache),
    PER_BATCH(block_table),
    FIELD(block_table.batch_stride),
    FIELD(block_table.pages),
    FIELD(block_table.shift),
    HEAD_SCALE(key_scale),
    HEAD_SCALE(value_scale),
    FIELD(partials.data),
    FIELD(partials.segments),
    STRIDED(bias),
    FIELD(bias.key_stride),
    PER_BATCH(key_lengths),
    PER_BATCH(query_lengths),
    PER_BATCH(key_starts),
    PER_BATCH(diagonal_offsets),
    FIELD(band.left),
    FIELD(band.right),
    FIELD(band.bounded_left),
    FIELD(band.bounded_right),
    FIELD(band.bottom_right),
    FIELD(scoring.scale),
    FIELD(scoring.softcap),
    FIELD(shape.heads),
    FIELD(shape.heads_per_key_head),
    FIELD(shape.queries),
    FIELD(shape.keys),
    FIELD(shape.batch),
    FIELD(work.first_batch),
    FIELD(work.first_head),
    FIELD(work.pairs),
    FIELD(work.heads_per_die),
    FIELD(work.dies),
    FIELD(work.order),
    FIELD(queue.taken),
    FIELD(tally.jobs),
    FIELD(tally.rows),
    FIELD(tally.workgroups),
    FIELD(groups.data),
    FIELD(groups.batch),
    FIELD(groups.query_rows),
    FIELD(groups.key_rows),
    FIELD(packing.is_packed),
    FIELD(packing.most_queries),
    FIELD(packing.most_keys),
    STRIDED(accumulator),
    STRIDED(key_parts),
    STRIDED(value_parts),
    PER_ROW(written),
    PER_ROW(shifts),
    PER_ROW(deltas),
    STRIDED(grad_query),
    STRIDED(grad_key),
    STRIDED(grad_value),
    STRIDED(grad_output),
    STRIDED(grad_logsumexp),
    FIELD(grad_logsumexp.is_given),
    FIELD(grad_bias.data),
    FIELD(grad_bias.batch),
    FIELD(grad_bias.heads),
    FIELD(grad_bias.queries),
    FIELD(grad_bias.keys),
    FIELD(grad_bias.first_tile),
    FIELD(dropout.seed),
    FIELD(dropout.threshold),
    FIELD(dropout.rescale),
    FIELD(global_scratch),
    FIELD(profile_scratch),
};

}  // namespace

size_t kernel_argument_offset(const std::string& name, size_t bytes) {
  const Field* field = std::ranges::find(kFields, name, &Field::name);
  TORCH_CHECK(field != std::end(kFields) && field->bytes == bytes, "sdpa_rocm: a kernel takes '",
              name, "' of ", bytes,
              " bytes, which this build of the extension cannot pass; reinstall the package");
  return field->offset;
}

}  // namespace sdpa_rocm
