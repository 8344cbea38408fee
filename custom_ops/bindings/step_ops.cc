// The ops between passes: sampling, verifying drafts and laying out the MTP head's rows.
#include "../common/drafts.h"
#include "../cpu/sampler.h"
#include "runtime.h"

namespace fdmtp {
namespace {

void Sample(Tensor& tokens, const Tensor& logprobs, const Tensor& count, const Tensor& logits,
            const OptionalTensor& token_of_column, const Tensor& floats, const Tensor& ints,
            const Tensor& edit_columns, const Tensor& edits, const Tensor& masks, int isa) {
  const Sampling args = {logits.data<float>(),
                         int(logits.shape()[1]),
                         token_of_column ? token_of_column->data<int32_t>() : nullptr,
                         reinterpret_cast<const SampleFloats*>(floats.data<float>()),
                         reinterpret_cast<const SampleInts*>(ints.data<int64_t>()),
                         edit_columns.data<int32_t>(),
                         reinterpret_cast<const LogitEdit*>(edits.data<float>()),
                         masks.data<uint8_t>(),
                         int(tokens.shape()[1]),
                         tokens.data<int32_t>(),
                         writable<float>(logprobs)};
  launch(isa, [args, count = count.data<int32_t>()](Cpu cpu) { sample(cpu, *count, args); });
}

void VerifyDrafts(Tensor& next_tokens, const Tensor& count, const Tensor& sampled_rows,
                  const Tensor& sampled, const Tensor& token_ids, const Tensor& parents, int isa) {
  launch(isa, [next = next_tokens.data<int32_t>(), count = count.data<int32_t>(),
               rows = sampled_rows.data<int32_t>(), sampled = sampled.data<int32_t>(),
               width = sampled.shape()[1], ids = token_ids.data<int32_t>(),
               parents = parents.data<int32_t>()](Cpu) {
    for (int i = 0; i < *count; ++i)
      next[rows[i]] = next_token(rows[i], sampled[i * width], ids, parents, next);
  });
}

void BuildMtpRows(Tensor& count, const Tensor& hidden_rows, const Tensor& token_ids,
                  const Tensor& positions, const Tensor& slots, const Tensor& target_count,
                  const Tensor& next_tokens, const Tensor& target_positions,
                  const Tensor& target_slots, const Tensor& num_drafting, const Tensor& drafting,
                  int isa) {
  const HeadRows head = {writable<int32_t>(hidden_rows), writable<int32_t>(token_ids),
                         writable<int32_t>(positions), writable<int32_t>(slots)};
  launch(isa, [head, count = count.data<int32_t>(), target_count = target_count.data<int32_t>(),
               next = next_tokens.data<int32_t>(), positions = target_positions.data<int32_t>(),
               slots = target_slots.data<int32_t>(), num_drafting = num_drafting.data<int32_t>(),
               drafting = drafting.data<int32_t>()](Cpu) {
    *count = build_mtp_rows({*target_count, next, positions, slots}, *num_drafting, drafting, head);
  });
}

}  // namespace
}  // namespace fdmtp

FDMTP_IN_PLACE_OP(fdmtp_sample, "logprobs", "count", "logits", paddle::Optional("token_of_column"),
                  "floats", "ints", "edit_columns", "edits", "masks")
    .Attrs({"isa: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::Sample));

FDMTP_IN_PLACE_OP(fdmtp_verify_drafts, "count", "sampled_rows", "sampled", "token_ids", "parents")
    .Attrs({"isa: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::VerifyDrafts));

FDMTP_IN_PLACE_OP(fdmtp_build_mtp_rows, "hidden_rows", "token_ids", "positions", "slots",
                  "target_count", "next_tokens", "target_positions", "target_slots", "num_drafting",
                  "drafting")
    .Attrs({"isa: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::BuildMtpRows));
