// The CUDA ops that prepare for the Triton attention kernel. See ops.h for their form.
#pragma once

#include "../common/kv_codec.h"

namespace fdmtp::cuda {

// A thread for each value. A slot holds [K and V, kv heads, head_dim] codes.
struct WriteC8 {
  uint8_t* cache;
  unsigned long long* tally;  // the values written, and those of them that were clipped
  const int32_t *count, *slots;
  const float *qkv, *scales;  // scales: the steps, then the zero points
  int64_t qkv_width, slot_width, type;

  FDMTP_SHARED void operator()(int64_t thread) const {
    const int64_t row = thread / slot_width, channel = thread % slot_width;
    if (row >= *count) return;
    const float value = qkv[(row + 1) * qkv_width - slot_width + channel];
    const float scaled = value / scales[channel] + scales[slot_width + channel];
    cache[slots[row] * slot_width + channel] =
        type == kInt8 ? encode_int8(scaled) : encode_e4m3(scaled);
    if (thread == 0) tally[0] += *count * slot_width;
    if (!is_clipped(KvType(type), scaled)) return;
#ifdef __CUDA_ARCH__
    atomicAdd(tally + 1, 1ull);
#else
    ++tally[1];
#endif
  }
};

// A thread for each row. An ancestor is displaced if the block table names another slot for its
// position, which happens only where a tree branches.
struct TraceAncestors {
  int32_t* first_displaced;  // a position, or INT32_MAX
  int32_t* paths;            // the slots of the row and its ancestors, nearest first
  const int32_t *count, *parents, *positions, *slots, *table_of_row, *block_tables;
  int64_t path_width, table_width, block_size;

  FDMTP_SHARED void operator()(int64_t row) const {
    if (row >= *count) return;
    const int32_t* table = block_tables + table_of_row[row] * table_width;
    int32_t first = INT32_MAX;
    for (int node = row, depth = 0; parents[node] >= 0 && depth < path_width; ++depth) {
      const int32_t position = positions[node];
      paths[row * path_width + depth] = slots[node];
      if (slots[node] != table[position / block_size] * block_size + position % block_size)
        first = position;
      node = parents[node];
    }
    first_displaced[row] = first;
  }
};

// One thread. It cuts attention into tasks: some rows of one sequence against some splits of its
// keys. Each split gets a task of its own if there is room for all the partial results.
struct PlanAttention {
  struct Task {
    int32_t first_row, rows, first_split, end_split;
    int32_t partial;  // which of its rows' partial results the task writes
  };
  struct Partials {
    int32_t first, count;
  };
  struct Group {
    int32_t rows, first_split, end_split;
    int32_t end_shared;  // From this split on, the rows see different slots.
  };

  int32_t* num_tasks;
  Task* tasks;
  Partials* partials_of_row;
  const int32_t *count, *key_ranges, *table_of_row, *first_displaced;
  int64_t group_rows, split_keys, capacity;

  FDMTP_SHARED Group group_at(int first_row) const {
    int32_t rows = 0, start = INT32_MAX, end = 0, displaced = INT32_MAX;
    for (int row = first_row;
         rows < group_rows && row < *count && table_of_row[row] == table_of_row[first_row];
         ++row, ++rows) {
      if (key_ranges[2 * row] < start) start = key_ranges[2 * row];
      if (key_ranges[2 * row + 1] > end) end = key_ranges[2 * row + 1];
      if (first_displaced[row] < displaced) displaced = first_displaced[row];
    }
    const int32_t keys = split_keys;
    if (start >= end) return {rows, 0, 0, 0};
    return {rows, start / keys, (end + keys - 1) / keys, displaced / keys};
  }

  FDMTP_SHARED void operator()(int64_t) const {
    int64_t wanted = 0;
    for (int row = 0; row < *count && wanted <= capacity;) {
      const Group group = group_at(row);
      wanted += group.rows * (group.end_split - group.first_split);
      row += group.rows;
    }
    int32_t made = 0, used = 0;
    for (int row = 0; row < *count;) {
      const Group group = group_at(row);
      const int32_t stride = wanted <= capacity ? 1 : group.end_split - group.first_split;
      int32_t parts = 0;
      for (int32_t split = group.first_split; split < group.end_split; split += stride, ++parts) {
        const int32_t rows = split + stride <= group.end_shared ? group.rows : 1;
        for (int first = row; first < row + group.rows; first += rows)
          tasks[made++] = {first, rows, split, split + stride, parts};
      }
      for (const int end = row + group.rows; row < end; ++row, used += parts)
        partials_of_row[row] = {used, parts};
    }
    *num_tasks = made;
  }
};

}  // namespace fdmtp::cuda
