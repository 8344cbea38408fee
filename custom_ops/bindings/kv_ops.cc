// The ops that touch a KV cache, on the terms of layer_ops.cc. An 8-bit cache comes with `scales`.
#include "../cpu/kv_layout.h"
#include "runtime.h"

namespace fdmtp {
namespace {

KvCache cache_of(const Tensor& cache, const OptionalTensor& scales, const Ints& shape) {
  return kv_cache(writable<uint8_t>(cache), KvType(shape[0]), shape[1], shape[2], shape[3],
                  scales ? scales->data<float>() : nullptr);
}

// An 8-bit write adds to `tally`: the values written, and those of them that were clipped.
void RopeAndCache(Tensor& qkv, const Tensor& count, const Tensor& cache,
                  const OptionalTensor& scales, const Tensor& rope_table, const Tensor& positions,
                  const Tensor& slots, const Tensor& tally, int isa, const Ints& cache_shape) {
  const KvCache kv = cache_of(cache, scales, cache_shape);
  const int heads = qkv.shape()[1] / kv.head_dim - 2 * kv.kv_heads;
  launch(isa, [kv, heads, qkv = qkv.data<float>(), count = count.data<int32_t>(),
               table = rope_table.data<float>(), positions = positions.data<int32_t>(),
               slots = slots.data<int32_t>(), tally = writable<int64_t>(tally)](Cpu cpu) {
    tally[1] += rope_and_cache(cpu, *count, qkv, heads, table, kv, positions, slots);
    if (kv.scales) tally[0] += int64_t{*count} * 2 * kv.kv_heads * kv.head_dim;
  });
}

void PagedAttention(Tensor& out, const Tensor& count, const Tensor& cache,
                    const OptionalTensor& scales, const Tensor& qkv, const Tensor& key_ranges,
                    const Tensor& positions, const Tensor& slots, const Tensor& parents,
                    const Tensor& table_of_row, const Tensor& block_tables, int isa,
                    const Ints& cache_shape) {
  const KvCache kv = cache_of(cache, scales, cache_shape);
  const Attention args = {qkv.data<float>(),
                          int(out.shape()[1] / kv.head_dim),
                          kv,
                          key_ranges.data<int32_t>(),
                          positions.data<int32_t>(),
                          slots.data<int32_t>(),
                          parents.data<int32_t>(),
                          out.data<float>()};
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
                  "key_ranges", "positions", "slots", "parents", "table_of_row", "block_tables")
    .Attrs({"isa: int", "cache_shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fdmtp::PagedAttention));

FDMTP_IN_PLACE_OP(fdmtp_read_kv, "cache", paddle::Optional("scales"), "slots")
    .Attrs({"isa: int", "cache_shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fdmtp::ReadKv));

FDMTP_IN_PLACE_OP(fdmtp_move_kv, "count", "sources", "destinations")
    .Attrs({"isa: int", "cache_shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fdmtp::MoveKv));
