// The one public op, so it checks everything that it is about to index with.
#include <algorithm>

#include "../cpu/isa.h"
#include "../cuda/ops.h"
#include "runtime.h"

namespace fdmtp {
namespace {

int64_t width(const Tensor& tensor) {
  return tensor.numel() / std::max<int64_t>(1, tensor.dims().size() ? tensor.dims()[0] : 1);
}

struct SlotTensors {
  Tensor this_time, encoder, decoder, first_tokens, full, cursors, is_blocked, states, rollback;

  template <class T>
  T* checked(const Tensor& tensor, const char* name) const {
    constexpr bool is_bool = std::is_same_v<T, bool>;
    const int64_t slots = this_time.numel();
    PD_CHECK(tensor.place() == this_time.place(), name, " must be beside seq_lens_this_time.");
    PD_CHECK(tensor.dtype() == (is_bool ? paddle::DataType::BOOL : paddle::DataType::INT32), name,
             is_bool ? " must be bool." : " must be int32.");
    PD_CHECK(tensor.dims().size() > 0 && tensor.dims()[0] >= slots && tensor.numel() >= slots, name,
             " needs a row for each of the ", slots, " slots.");
    return tensor.numel() ? writable<T>(tensor) : nullptr;
  }

  MaskOffsets pointers() const {
    return {checked<int32_t>(this_time, "seq_lens_this_time"),
            checked<int32_t>(encoder, "seq_lens_encoder"),
            checked<int32_t>(decoder, "seq_lens_decoder"),
            checked<int32_t>(first_tokens, "cu_seqlens_q"),
            checked<int32_t>(full, "attn_mask_offsets_full"),
            width(full),
            checked<int32_t>(cursors, "attn_mask_offsets_decoder"),
            checked<bool>(is_blocked, "is_block_step"),
            checked<int32_t>(states, "decode_states"),
            width(states),
            checked<int32_t>(rollback, "mask_rollback")};
  }
};

void check_slots(const MaskOffsets& args, int slots, int64_t tokens) {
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
}

#ifdef PADDLE_WITH_CUDA
void update_on_gpu(const SlotTensors& given, int32_t* ranges, int64_t tokens) {
  const int64_t slots = given.this_time.numel();
  if (slots > 0) {
    // The checks read copies of the lengths, which costs a wait for the stream.
    MaskOffsets lengths = given.pointers();
    std::vector<Tensor> copies;
    for (const Tensor& each : {given.this_time, given.encoder, given.decoder, given.first_tokens,
                               given.states, given.is_blocked})
      copies.push_back(each.copy_to(paddle::CPUPlace(), true));
    lengths.seq_lens_this_time = copies[0].data<int32_t>();
    lengths.seq_lens_encoder = copies[1].data<int32_t>();
    lengths.seq_lens_decoder = copies[2].data<int32_t>();
    lengths.cu_seqlens_q = copies[3].data<int32_t>();
    lengths.decode_states = copies[4].data<int32_t>();
    lengths.is_block_step = copies[5].data<bool>();
    check_slots(lengths, slots, tokens);
  }
  const cuda::Clear clear = {ranges};
  const cuda::UpdateAttnMaskOffsets update = {ranges, given.pointers()};
  const auto stream = given.this_time.stream();
  check_launch(cuda::fdmtp_launch_clear(&clear, 2 * tokens, stream));
  check_launch(cuda::fdmtp_launch_update_attn_mask_offsets(&update, slots, stream));
}
#endif

std::vector<Tensor> UpdateAttnMaskOffsets(
    const Tensor& ids_remove_padding, const Tensor& seq_lens_this_time,
    const Tensor& seq_lens_encoder, const Tensor& seq_lens_decoder, const Tensor& cu_seqlens_q,
    const Tensor& attn_mask_offsets_full, const Tensor& attn_mask_offsets_decoder,
    const Tensor& is_block_step, const Tensor& decode_states, const Tensor& mask_rollback) {
  const int64_t tokens = ids_remove_padding.numel(), slots = seq_lens_this_time.numel();
  const SlotTensors given = {seq_lens_this_time, seq_lens_encoder,       seq_lens_decoder,
                             cu_seqlens_q,       attn_mask_offsets_full, attn_mask_offsets_decoder,
                             is_block_step,      decode_states,          mask_rollback};
  Tensor key_ranges = paddle::experimental::empty({2 * tokens}, paddle::DataType::INT32,
                                                  seq_lens_this_time.place());
  int32_t* ranges = tokens ? key_ranges.data<int32_t>() : nullptr;
#ifdef PADDLE_WITH_CUDA
  if (seq_lens_this_time.is_gpu()) {
    update_on_gpu(given, ranges, tokens);
    return {key_ranges};
  }
#endif
  PD_CHECK(seq_lens_this_time.is_cpu(),
           "the tensors must be on the CPU, or on a GPU in a CUDA build.");
  const MaskOffsets args = given.pointers();
  check_slots(args, slots, tokens);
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
