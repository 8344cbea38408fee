// The rule of update_attn_mask_offsets for one batch slot, free of any device or framework.
#pragma once

#include <cstdint>

#include "shared.h"

namespace fdmtp {

// Fields keep the names of the op's arguments. "Encoder" means prefill.
struct MaskOffsets {
  const int32_t* seq_lens_this_time;
  const int32_t* seq_lens_encoder;
  const int32_t* seq_lens_decoder;
  const int32_t* cu_seqlens_q;
  const int32_t* offsets_full;
  int64_t full_width;
  int32_t* offsets_decoder;
  const bool* is_block_step;
  int32_t* decode_states;
  int64_t states_width;
  int32_t* mask_rollback;
};

enum class SlotKind { kIdle, kImageGeneration, kPrefill, kDecode };

FDMTP_SHARED inline SlotKind slot_kind(const MaskOffsets& args, int slot) {
  constexpr int32_t kImageGenerationState = 2;
  if (args.is_block_step[slot]) return SlotKind::kIdle;
  const bool has_history = args.seq_lens_decoder[slot] > 0;
  if (args.seq_lens_encoder[slot] <= 0) return has_history ? SlotKind::kDecode : SlotKind::kIdle;
  return has_history && args.decode_states[slot * args.states_width] == kImageGenerationState
             ? SlotKind::kImageGeneration
             : SlotKind::kPrefill;
}

// `key_ranges` holds a zeroed (start, end) pair per token.
FDMTP_SHARED inline void update_slot(const MaskOffsets& args, int slot, int32_t* key_ranges) {
  const SlotKind kind = slot_kind(args, slot);
  if (kind == SlotKind::kIdle) return;
  const int32_t tokens = args.seq_lens_this_time[slot];
  const int32_t cursor = args.offsets_decoder[slot] - args.mask_rollback[slot];
  for (int i = 0; i < tokens; ++i) {
    key_ranges[2 * (args.cu_seqlens_q[slot] + i) + 1] =
        kind == SlotKind::kDecode    ? cursor + i + 1
        : kind == SlotKind::kPrefill ? args.offsets_full[slot * args.full_width + i] + 1
                                     : args.seq_lens_decoder[slot] + tokens;
  }
  if (kind != SlotKind::kDecode) return;
  args.offsets_decoder[slot] = cursor + tokens;
  args.mask_rollback[slot] = 0;
  if (tokens <= 1) return;
  for (int i = 0; i < args.states_width; ++i)
    args.decode_states[slot * args.states_width + i] = i < tokens ? 0 : -1;
}

}  // namespace fdmtp
