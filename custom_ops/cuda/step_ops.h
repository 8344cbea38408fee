// The CUDA ops around a pass. See ops.h for their form.
#pragma once

#include "../common/drafts.h"
#include "../common/mask_offsets.h"

namespace fdmtp::cuda {

// Spreads one upload over many buffers, or gathers many for one download.
struct CopySegments {
  static constexpr int kBytesPerThread = 16;
  const int64_t* table;  // (destination, source, bytes) for each segment
  int64_t first_segment;
  int64_t threads_per_segment;

  FDMTP_SHARED void operator()(int64_t thread) const {
    const int64_t* segment = table + 3 * (first_segment + thread / threads_per_segment);
    const int64_t first = thread % threads_per_segment * kBytesPerThread;
    const int64_t count = segment[2] - first;
    char* __restrict__ destination = reinterpret_cast<char*>(segment[0] + first);
    const char* __restrict__ source = reinterpret_cast<const char*>(segment[1] + first);
    for (int i = 0; i < kBytesPerThread; ++i) {
      if (i < count) destination[i] = source[i];
    }
  }
};

struct Clear {
  int32_t* values;

  FDMTP_SHARED void operator()(int64_t index) const { values[index] = 0; }
};

struct UpdateAttnMaskOffsets {
  int32_t* key_ranges;  // cleared beforehand
  MaskOffsets args;

  FDMTP_SHARED void operator()(int64_t slot) const { update_slot(args, slot, key_ranges); }
};

// A root's thread goes through its whole tree, since a row depends on its parent's result.
struct VerifyDrafts {
  int32_t* next_tokens;
  const int32_t *count, *sampled_rows, *sampled, *token_ids, *parents;
  int64_t sampled_width;

  FDMTP_SHARED void operator()(int64_t index) const {
    if (index >= *count || parents[sampled_rows[index]] >= 0) return;
    do {
      const int row = sampled_rows[index];
      next_tokens[row] =
          next_token(row, sampled[index * sampled_width], token_ids, parents, next_tokens);
    } while (++index < *count && parents[sampled_rows[index]] >= 0);
  }
};

// One thread.
struct BuildMtpRows {
  int32_t* count;
  HeadRows head;
  const int32_t *target_count, *next_tokens, *positions, *slots, *num_drafting, *drafting;

  FDMTP_SHARED void operator()(int64_t) const {
    const TargetRows target = {*target_count, next_tokens, positions, slots};
    *count = build_mtp_rows(target, *num_drafting, drafting, head);
  }
};

}  // namespace fdmtp::cuda
