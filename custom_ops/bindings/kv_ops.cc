// The ops that touch a KV cache, on the terms of layer_ops.cc. An 8-bit cache comes with `scales`.
#include "../cpu/kv_layout.h"
#include "runtime.h"

namespace fdmtp {
namespace {

KvCache cache_of(const Tensor& cache, const OptionalTensor& scales, const Ints& shape) {
  return kv_cache(writable<uint8_t>(cache), KvType(shape[0]), shape[1], shape[2], shape[3],
                  shape[4], scales ? scales->data<float>() : nullptr);
}

RopeTable rope_table_of(const Tensor& table, const Tensor& positions) {
  return {table.data<float>(), int(table.shape()[1]), positions.data<int32_t>()};
}

void Rotate(Tensor& x, const Tensor& count, const Tensor& rope_table, const Tensor& positions,
            int isa, int head_dim) {
  launch(isa, [head_dim, heads = int(x.shape()[1] / head_dim), x = x.data<float>(),
               count = count.data<int32_t>(), rope = rope_table_of(rope_table, positions)](
                  Cpu cpu) { rotate(cpu, *count, x, heads, head_dim, rope); });
}

// An 8-bit write adds to `tally`: the values written, and those of them that were clipped.
void RopeAndCache(Tensor& qkv, const Tensor& count, const Tensor& cache,
                  const OptionalTensor& scales, const Tensor& rope_table, const Tensor& positions,
                  const Tensor& slots, const Tensor& tally, int isa, const Ints& cache_shape) {
  const KvCache kv = cache_of(cache, scales, cache_shape);
  const int heads = (qkv.shape()[1] - slot_width(kv)) / kv.head_dim;
  const RopeTable rope = rope_table_of(rope_table, positions);
  launch(isa, [kv, heads, rope, qkv = qkv.data<float>(), count = count.data<int32_t>(),
               slots = slots.data<int32_t>(), tally = writable<int64_t>(tally)](Cpu cpu) {
    tally[1] += rope_and_cache(cpu, *count, qkv, heads, rope, kv, slots);
    if (kv.scales) tally[0] += int64_t{*count} * slot_width(kv);
  });
}

void PagedAttention(Tensor& out, const Tensor& count, const Tensor& cache,
                    const OptionalTensor& scales, const Tensor& qkv, const Tensor& key_ranges,
                    const Tensor& positions, const Tensor& slots, const Tensor& parents,
                    const Tensor& table_of_row, const Tensor& block_tables,
                    const OptionalTensor& sinks, int isa, const Ints& cache_shape,
                    float score_scale) {
  const KvCache kv = cache_of(cache, scales, cache_shape);
  const Attention args = {qkv.data<float>(),
                          int(out.shape()[1] / (kv.latent_rank ? kv.latent_rank : kv.head_dim)),
                          kv,
                          key_ranges.data<int32_t>(),
                          positions.data<int32_t>(),
                          slots.data<int32_t>(),
                          parents.data<int32_t>(),
                          out.data<float>(),
                          score_scale,
                          int(qkv.shape()[1]),
                          sinks ? sinks->data<float>() : nullptr};
  const BlockTables tables = {block_tables.data<int32_t>(), int(block_tables.shape()[1]),
                              table_of_row.data<int32_t>()};
  launch(isa, [args, tables, count = count.data<int32_t>()](Cpu cpu) {
    attention(cpu, *count, args, tables);
  });
}

void ReadKv(Tensor& out, const Tensor& cache, const OptionalTensor& scales, const Tensor& slots,
            int isa, const Ints& cache_shape) {
  launch(isa, [kv = cache_of(cache, scales, cache_shape), out = out.data<float>(),
               count = int(slots.numel()),
               slots = slots.data<int32_t>()](Cpu cpu) { read_kv(cpu, count, kv, slots, out); });
}

void MoveKv(Tensor& cache, const Tensor& count, const Tensor& sources, const Tensor& destinations,
            int isa, const Ints& cache_shape) {
  launch(isa, [kv = cache_of(cache, paddle::none, cache_shape), count = count.data<int32_t>(),
               sources = sources.data<int32_t>(), destinations = destinations.data<int32_t>()](
                  Cpu) { move_kv(*count, kv, sources, destinations); });
}

}  // namespace
}  // namespace fdmtp

FDMTP_IN_PLACE_OP(fdmtp_rope_and_cache, "count", "cache", paddle::Optional("scales"), "rope_table",
                  "positions", "slots", "tally")
    .Attrs({"isa: int", "cache_shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fdmtp::RopeAndCache));

FDMTP_IN_PLACE_OP(fdmtp_attention, "count", "cache", paddle::Optional("scales"), "qkv",
                  "key_ranges", "positions", "slots", "parents", "table_of_row", "block_tables",
                  paddle::Optional("sinks"))
    .Attrs({"isa: int", "cache_shape: std::vector<int>", "score_scale: float"})
    .SetKernelFn(PD_KERNEL(fdmtp::PagedAttention));

FDMTP_IN_PLACE_OP(fdmtp_rotate, "count", "rope_table", "positions")
    .Attrs({"isa: int", "head_dim: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::Rotate));

FDMTP_IN_PLACE_OP(fdmtp_read_kv, "cache", paddle::Optional("scales"), "slots")
    .Attrs({"isa: int", "cache_shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fdmtp::ReadKv));

FDMTP_IN_PLACE_OP(fdmtp_move_kv, "count", "sources", "destinations")
    .Attrs({"isa: int", "cache_shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fdmtp::MoveKv));
