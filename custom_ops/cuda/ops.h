// An op is a struct of 8-byte fields, whose call operator does the work of one thread. A caller
// gives the fields in order, as words. A GPU runs the threads as a kernel, and a CPU as a loop.
#pragma once

#include <cstring>

#include "async_ops.h"
#include "attention_ops.h"
#include "step_ops.h"

#define FDMTP_CUDA_OPS(X)                            \
  X(copy_segments, CopySegments)                     \
  X(clear, Clear)                                    \
  X(update_attn_mask_offsets, UpdateAttnMaskOffsets) \
  X(verify_drafts, VerifyDrafts)                     \
  X(build_mtp_rows, BuildMtpRows)                    \
  X(count_accepted, CountAccepted)                   \
  X(copy_shifted, CopyShifted)                       \
  X(shift_rows, ShiftRows)                           \
  X(write_c8, WriteC8)                               \
  X(trace_ancestors, TraceAncestors)                 \
  X(plan_attention, PlanAttention)

namespace fdmtp::cuda {

template <class Op>
Op from_words(const void* words) {
  Op op;
  std::memcpy(&op, words, sizeof op);
  return op;
}

// Defined in launch.cu. Each returns CUDA's error message, or null.
#define FDMTP_DECLARE_LAUNCH(name, Op) \
  extern "C" const char* fdmtp_launch_##name(const void* words, int64_t threads, void* stream);
FDMTP_CUDA_OPS(FDMTP_DECLARE_LAUNCH)

}  // namespace fdmtp::cuda
