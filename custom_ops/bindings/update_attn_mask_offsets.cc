// The one public op, so it checks everything that it is about to index with.
#include <algorithm>

#include "../common/mask_offsets.h"
#include "../cpu/isa.h"
#include "runtime.h"

namespace fdmtp {
namespace {

template <class T>
T* checked(const Tensor& tensor, const char* name, int64_t least_rows) {
  constexpr bool is_bool = std::is_same_v<T, bool>;
  PD_CHECK(tensor.is_cpu(), name, " must be on the CPU.");
  PD_CHECK(tensor.dtype() == (is_bool ? paddle::DataType::BOOL : paddle::DataType::INT32), name,
           is_bool ? " must be bool." : " must be int32.");
  PD_CHECK(
      tensor.dims().size() > 0 && tensor.dims()[0] >= least_rows && tensor.numel() >= least_rows,
      name, " needs a row for each of the ", least_rows, " slots.");
  return tensor.numel() ? writable<T>(tensor) : nullptr;
}

int64_t width(const Tensor& tensor) {
  return tensor.numel() / std::max<int64_t>(1, tensor.dims().size() ? tensor.dims()[0] : 1);
}

std::vector<Tensor> UpdateAttnMaskOffsets(
    const Tensor& ids_remove_padding, const Tensor& seq_lens_this_time,
    const Tensor& seq_lens_encoder, const Tensor& seq_lens_decoder, const Tensor& cu_seqlens_q,
    const Tensor& attn_mask_offsets_full, const Tensor& attn_mask_offsets_decoder,
    const Tensor& is_block_step, const Tensor& decode_states, const Tensor& mask_rollback) {
  const int64_t tokens = ids_remove_padding.numel(), slots = seq_lens_this_time.numel();
  const MaskOffsets args = {
      checked<int32_t>(seq_lens_this_time, "seq_lens_this_time", slots),
      checked<int32_t>(seq_lens_encoder, "seq_lens_encoder", slots),
      checked<int32_t>(seq_lens_decoder, "seq_lens_decoder", slots),
      checked<int32_t>(cu_seqlens_q, "cu_seqlens_q", slots),
      checked<int32_t>(attn_mask_offsets_full, "attn_mask_offsets_full", slots),
      width(attn_mask_offsets_full),
      checked<int32_t>(attn_mask_offsets_decoder, "attn_mask_offsets_decoder", slots),
      checked<bool>(is_block_step, "is_block_step", slots),
      checked<int32_t>(decode_states, "decode_states", slots),
      width(decode_states),
      checked<int32_t>(mask_rollback, "mask_rollback", slots)};
  for (int slot = 0; slot < slots; ++slot) {
    const SlotKind kind = slot_kind(args, slot);
    if (kind == SlotKind::kIdle) continue;
    const int64_t first = args.cu_seqlens_q[slot], count = args.seq_lens_this_time[slot];
    PD_CHECK(first >= 0 && count >= 0 && first + count <= tokens,
             "cu_seqlens_q and seq_lens_this_time put slot ", slot, " outside the ", tokens,
             " tokens of ids_remove_padding.");
    PD_CHECK(kind != SlotKind::kPrefill || count <= args.full_width,
             "attn_mask_offsets_full is narrower than the ", count, " tokens of slot ", slot, ".");
  }

  Tensor key_ranges =
      paddle::experimental::empty({2 * tokens}, paddle::DataType::INT32, paddle::CPUPlace());
  int32_t* ranges = tokens ? key_ranges.data<int32_t>() : nullptr;
  // A replay refills this same result, and skips the checks above.
  launch(kPlain, [args, ranges, tokens, slots](Cpu) {
    std::fill_n(ranges, 2 * tokens, 0);
    for (int slot = 0; slot < slots; ++slot) update_slot(args, slot, ranges);
  });
  return {key_ranges};
}

}  // namespace
}  // namespace fdmtp

// The prefix lets FastDeploy's own op be loaded in the same process.
PD_BUILD_OP(fdmtp_update_attn_mask_offsets)
    .Inputs({"ids_remove_padding", "seq_lens_this_time", "seq_lens_encoder", "seq_lens_decoder",
             "cu_seqlens_q", "attn_mask_offsets_full", "attn_mask_offsets_decoder", "is_block_step",
             "decode_states", "mask_rollback"})
    .Outputs({"attn_mask_offsets"})
    .SetKernelFn(PD_KERNEL(fdmtp::UpdateAttnMaskOffsets));
