// The CUDA ops of fastdeploy_mtp/backend/async_ops.py. See ops.h for their form.
#pragma once

#include "../common/drafts.h"

namespace fdmtp::cuda {

// A thread for each chain.
struct CountAccepted {
  int32_t* shifts;
  const int32_t *spans, *next_tokens;

  FDMTP_SHARED void operator()(int64_t chain) const {
    const int32_t first = spans[2 * chain], rows = spans[2 * chain + 1];
    int32_t accepted = 0;
    while (accepted + 1 < rows && next_tokens[first + accepted + 1] != kRejected) ++accepted;
    shifts[chain] = accepted;
  }
};

// A thread for each copy. A value is one or two words.
struct CopyShifted {
  int32_t* out;
  const int32_t *copies, *shifts, *source;
  int64_t words;

  FDMTP_SHARED void operator()(int64_t index) const {
    const int32_t* copy = copies + 3 * index;
    const int32_t* value = source + (copy[1] + shifts[copy[2]]) * words;
    for (int word = 0; word < words; ++word) out[copy[0] * words + word] = value[word];
  }
};

// A thread for each row.
struct ShiftRows {
  int32_t *positions, *slots, *key_ranges;
  const int32_t *shifts, *table_of_row, *block_tables;
  int64_t table_width, block_size;

  FDMTP_SHARED void operator()(int64_t row) const {
    const int32_t table = table_of_row[row], shift = shifts[table];
    if (shift == 0) return;
    const int32_t position = positions[row] += shift;
    const int32_t block = block_tables[table * table_width + position / block_size];
    slots[row] = block * block_size + position % block_size;
    key_ranges[2 * row + 1] += shift;
  }
};

}  // namespace fdmtp::cuda
