// Every value that a generated kernel may take. kernels/arguments.py describes the records.
// A kernel lists the ones that it takes by name and size, so the order here does not matter.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace sdpa_rocm {

struct KernelArguments {
  struct Rows {
    const void* data;
    int64_t batch_stride, head_stride;
    int32_t row_stride;
  };
  struct Residual {
    void* data;
  };
  struct Grades {
    void* data;
    int32_t count;
  };
  struct Cache {
    const void* data;
    int64_t page_stride, head_stride, row_stride;
  };
  struct BlockTable {
    const void* data;
    int64_t batch_stride;
    int32_t stride, words, pages, shift;
  };
  struct HeadScale {
    const void* data;
    int64_t stride;
    int32_t is_given;
  };
  struct Partials {
    void* data;
    int32_t segments;
  };
  struct Bias {
    const void* data;
    int64_t batch_stride, head_stride, row_stride, key_stride;
  };
  struct PerBatch {
    const void* data;
    int32_t stride, words;
  };
  struct Band {
    int64_t left, right;
    int32_t bounded_left, bounded_right, bottom_right;
  };
  struct Scoring {
    float scale, softcap;
  };
  struct Shape {
    int32_t heads, heads_per_key_head, queries, keys, batch;
  };
  struct Slice {
    int64_t first_batch;
    int32_t first_head, pairs, heads_per_die, dies;
    void* order;
  };
  struct Queue {
    void* taken;
  };
  struct Tally {
    void *jobs, *rows;
    int32_t workgroups;
  };
  struct Groups {
    void* data;
    int32_t batch, query_rows, key_rows;
  };
  struct Packing {
    int32_t is_packed, most_queries, most_keys;
  };
  struct RowValues {
    const void* data;
    int64_t batch_stride, head_stride;
  };
  struct StridedValues {
    const void* data;
    int64_t batch_stride, head_stride, row_stride;
    int32_t is_given;
  };
  struct BiasGradient {
    void* data;
    int32_t batch, heads, queries, keys;
    int32_t first_tile;
  };
  struct Dropout {
    const void* seed;
    uint32_t threshold;
    float rescale;
  };

  Rows query, key, value, output;
  Rows grad_query, grad_key, grad_value, grad_output;
  Cache key_cache, value_cache;
  BlockTable block_table;
  HeadScale key_scale, value_scale;
  Partials partials;
  StridedValues grad_logsumexp;
  BiasGradient grad_bias;
  RowValues shifts, deltas;
  Dropout dropout;
  void *logsumexp, *terms;
  Residual residual;
  Grades grades;
  Bias bias;
  PerBatch key_lengths, query_lengths, key_starts, diagonal_offsets;
  Band band;
  Scoring scoring;
  Shape shape;
  Slice work;
  Queue queue;
  Tally tally;
  Groups groups;
  Packing packing;
  RowValues written;
  Rows accumulator, key_parts, value_parts;
  // Triton appends these two to every kernel.
  void* global_scratch;
  void* profile_scratch;
};

// Where in KernelArguments a kernel's parameter is. Throws unless name and size both match.
size_t kernel_argument_offset(const std::string& name, size_t bytes);

}  // namespace sdpa_rocm
