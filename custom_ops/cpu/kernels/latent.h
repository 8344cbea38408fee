// A latent cache: one plain row for each slot, which is every head's key and ends with their value.
//
// So many heads share a row that a lane can own a head. Each row of the batch is computed alone.
#pragma once

#include "kv_access.h"

namespace fdmtp::FDMTP_ISA {

inline int write_latent(const KvCache& cache, int slot, const float* x) {
  uint8_t* stored = latent_at(cache, slot);
  int clipped = 0;
  for (int i = 0; i < cache.head_dim; ++i) {
    if (cache.type == kFloat16) {
      store(stored + 2 * i, to_half(saturate(x[i], kHalfBound)));
      continue;
    }
    const float scaled = x[i] / cache.scales[i] + cache.scales[cache.head_dim + i];
    clipped += is_clipped(cache.type, scaled);
    stored[i] = cache.type == kInt8 ? encode_int8(scaled) : encode_e4m3(scaled);
  }
  return clipped;
}

inline void read_latent(const KvCache& cache, int slot, float* __restrict x) {
  const uint8_t* stored = latent_at(cache, slot);
  const int dim = cache.head_dim;
  if (cache.type == kInt8) {
    for (int i = 0; i < dim; ++i) x[i] = decode_int8(stored[i]);
  } else {
    for (int i = 0; i < dim; i += kLanes) {
      const bool is_half = cache.type == kFloat16;
      const F32 values = is_half ? load_half(stored + 2 * i) : load_e4m3(stored + i) * kE4m3Shift;
      store_some(x + i, values, dim - i);
    }
  }
  if (!cache.scales) return;
  for (int i = 0; i < dim; ++i) x[i] = (x[i] - cache.scales[dim + i]) * cache.scales[i];
}

using ByHead = F32[2];

// sums[m] += factors[m * row_stride + n * inner_stride] * vectors[n], over n in order.
inline void add_products(const float* factors, int row_stride, int inner_stride, int rows,
                         int inner, const ByHead* vectors, ByHead* sums) {
  for (int first = 0; first < rows; first += kFloatTileRows) {
    with_constant<kFloatTileRows>(rows - first, [&](auto height) {
      constexpr int kRows = decltype(height)::value;
      ByHead held[kRows];
      FDMTP_UNROLL
      for (int m = 0; m < kRows; ++m)
        held[m][0] = sums[first + m][0], held[m][1] = sums[first + m][1];
      const float* column = factors + first * row_stride;
      for (int n = 0; n < inner; ++n, column += inner_stride) {
        FDMTP_UNROLL
        for (int m = 0; m < kRows; ++m) {
          const F32 factor = splat(column[m * row_stride]);
          held[m][0] = fma(vectors[n][0], factor, held[m][0]);
          held[m][1] = fma(vectors[n][1], factor, held[m][1]);
        }
      }
      FDMTP_UNROLL
      for (int m = 0; m < kRows; ++m)
        sums[first + m][0] = held[m][0], sums[first + m][1] = held[m][1];
    });
  }
}

inline int slot_seen_by(const Attention& args, int row, const int32_t* table, int position) {
  while (args.parents[row] >= 0 && args.positions[row] > position) row = args.parents[row];
  if (args.parents[row] >= 0 && args.positions[row] == position) return args.slots[row];
  const int size = args.cache.block_size;
  return table[position / size] * size + position % size;
}

inline void attend_latent(const Attention& args, int row, const int32_t* table, int first_head,
                          float* scratch) {
  const int dim = args.cache.head_dim, rank = args.cache.latent_rank;
  const int heads = min(2 * kLanes, args.heads - first_head);
  const size_t first_query = size_t(row) * args.heads + first_head;
  ByHead *queries = reinterpret_cast<ByHead*>(scratch), *mixed = queries + dim;
  float* keys = reinterpret_cast<float*>(mixed + rank);
  std::memset(queries, 0, (dim + rank) * sizeof(ByHead));
  for (int head = 0; head < heads; ++head) {
    const float* query = args.qkv + (first_query + head) * dim;
    for (int i = 0; i < dim; ++i)
      queries[i][head / kLanes][head % kLanes] = query[i] * args.score_scale;
  }

  ByHead peak = {splat(-kInfinity), splat(-kInfinity)}, total = {};
  const int end = args.key_ranges[2 * row + 1];
  for (int first = args.key_ranges[2 * row]; first < end; first += kLatentTile) {
    const int count = min(kLatentTile, end - first);
    for (int key = 0; key < count; ++key)
      read_latent(args.cache, slot_seen_by(args, row, table, first + key), keys + key * dim);
    ByHead weights[kLatentTile] = {};
    add_products(keys, dim, 1, count, dim, queries, weights);
    for (int half = 0; half < 2; ++half) {
      F32 higher = peak[half];
      for (int key = 0; key < count; ++key) higher = max(higher, weights[key][half]);
      const F32 kept = exp(peak[half] - higher);
      peak[half] = higher;
      total[half] *= kept;
      for (int key = 0; key < count; ++key)
        total[half] += weights[key][half] = exp(weights[key][half] - higher);
      for (int i = 0; i < rank; ++i) mixed[i][half] *= kept;
    }
    add_products(keys + dim - rank, 1, dim, rank, count, weights, mixed);
  }

  for (int head = 0; head < heads; ++head) {
    const float sum = total[head / kLanes][head % kLanes], scale = sum > 0 ? 1 / sum : 0;
    float* out = args.out + (first_query + head) * rank;
    for (int i = 0; i < rank; ++i) out[i] = mixed[i][head / kLanes][head % kLanes] * scale;
  }
}

}  // namespace fdmtp::FDMTP_ISA
