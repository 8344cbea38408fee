// Attention's products over an int8 cache, in integers. Queries and softmax weights are rounded to
// 16 bits, far finer than the cache. Sums are then exact in any order, and a hidden key can simply
// get weight 0.
#pragma once

#include "key_tile.h"

namespace fdmtp::FDMTP_ISA {

class Int8Products {
 public:
  // A loaded element times kUnit, less kOffset, is its code.
  static constexpr float kUnit = 1, kOffset = kInt8Offset;
  static constexpr float kPeakWeight = 32541;  // weight(0)
  // With only 16 registers, more queries' sums would not fit beside the products.
  static constexpr int kTileQueries = kLanes == 8 ? kInt8TileRows : kFloatTileRows;

  Int8Products(const KvCache& cache, int kv_head) : cache_(cache), kv_head_(kv_head) {}

  // Rewrites the query as int16 values, with their scale in its last float.
  void prepare_query(float* query) const {
    const int dim = cache_.head_dim;
    F32 peaks = splat(1e-30f);
    for (int i = 0; i < dim; i += kLanes) peaks = max(peaks, abs(load_some(query + i, dim - i)));
    const float scale = max_lane(peaks) / min(INT16_MAX, INT32_MAX / UINT8_MAX / dim - 1);
    auto* rounded = reinterpret_cast<int16_t*>(query);
    const auto at = [&](int i) { return round_to_int(load_some(query + i, dim - i) / scale); };
    for (int i = 0; i < dim; i += 2 * kLanes) store(rounded + i, narrow(at(i), at(i + kLanes)));
    query[cache_.value_stride - 1] = scale;
  }

  template <int kQueries>
  void score(const float* queries, const KeyTile& tile, const KeyTile& next, int start, int end,
             TileWeights* scores) const {
    const int stride = cache_.value_stride, dim = round_up(cache_.head_dim, kQuad);
    const auto* rounded = reinterpret_cast<const int16_t*>(queries);
    for (unsigned key = start / (2 * kLanes) * (2 * kLanes); key < end; key += 2 * kLanes) {
      const uint8_t *left = key_in(tile, key), *right = key_in(tile, key + kLanes);
      const uint8_t* ahead = keys_ahead(cache_, next, key);
      I32 sums[kQueries][2];
      clear<kQueries>(sums);
      int i = 0;
      do {
        prefetch<2 * sizeof(I32)>(ahead + i * 2 * kLanes);
        add_quads<kQueries>(left + i * kKeyChunk, right + i * kKeyChunk, rounded + i, 2 * stride,
                            sums);
      } while ((i += kQuad) < dim);
      FDMTP_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        const float scale = queries[(q + 1) * stride - 1];
        store(scores[q] + key, to_float(sums[q][0]) * scale);
        store(scores[q] + key + kLanes, to_float(sums[q][1]) * scale);
      }
    }
  }

  float score_one(const float* query, int slot) const {
    const int lane = slot % kLanes;
    const uint8_t* keys = key_at(cache_, slot - lane, kv_head_);
    I32 sums[1][2] = {};
    for (int i = 0; i < cache_.head_dim; i += kQuad, keys += kQuad * kKeyChunk)
      add_quads<1>(keys, keys, reinterpret_cast<const int16_t*>(query) + i, 0, sums);
    return float(sums[0][0][lane]) * query[cache_.value_stride - 1];
  }

  // Rewrites scores as int16 weights, and returns their sum.
  static float weigh(float* scores, int from, int to, float peak) {
    I32 totals = {};
    for (int key = from; key < to; key += 2 * kLanes) {
      const I16 weights = narrow(weight(load<F32>(scores + key) - peak),
                                 weight(load<F32>(scores + key + kLanes) - peak));
      store(reinterpret_cast<int16_t*>(scores) + key, weights);
      totals = dot2(totals, weights, I16{} + 1);
    }
    return sum_lanes(totals);
  }

  template <int kQueries, class SlotOf>
  void mix(const KeyTile& tile, const KeyTile& next, const Visible* visible, SlotOf slot_of,
           TileWeights* weights, float* mixed) const {
    const int stride = cache_.value_stride, start = visible[0].start / kKeyChunk * kKeyChunk;
    int end = 0;
    std::memset(mixed, 0, kQueries * stride * sizeof(int32_t));
    for (int q = 0; q < kQueries; ++q) {
      end = max(end, visible[q].table_end);
      auto* own = reinterpret_cast<int16_t*>(weights[q]);
      for (int key = visible[q].table_end; key < visible[q].end; own[key++] = 0)
        add_value(slot_of(q, key), own[key], reinterpret_cast<int32_t*>(mixed + q * stride));
    }
    const auto* rounded = reinterpret_cast<const int16_t*>(weights);
    for (int i = 0; i < cache_.head_dim; i += 2 * kLanes) {
      I32 sums[kQueries][2];
      clear<kQueries>(sums);
      for (unsigned key = start; key < end; key += kKeyChunk) {
        const uint8_t* values = tile.values[key / kKeyChunk] + i * kQuad;
        const uint8_t* ahead = values_ahead(cache_, next, i, key / kKeyChunk);
        FDMTP_UNROLL
        for (int quad = 0; quad < kKeyChunk; quad += kQuad, values += kQuad * stride) {
          prefetch<2 * sizeof(I32)>(ahead + quad * 2 * kLanes);
          add_quads<kQueries>(values, values + kQuad * kLanes, rounded + key + quad, 2 * kKeyTile,
                              sums);
        }
      }
      FDMTP_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        float* out = mixed + q * stride + i;
        store(out, to_float(load<I32>(out) + sums[q][0]));
        store(out + kLanes, to_float(load<I32>(out + kLanes) + sums[q][1]));
      }
    }
  }

 private:
  // Just under 2^15 times e^x, to a part in 10,000. A tile of these times a byte fits int32.
  static FDMTP_INLINE I32 weight(F32 x) {
    const F32 power = max(fma(x, splat(1.44269504f), splat(14.99f)), splat(-2.0f));
    const I32 whole = round_to_int(power);
    const F32 rest = power - to_float(whole);
    F32 series = fma(rest, splat(0.0551716f), splat(0.2426111f));
    series = fma(fma(series, rest, splat(0.6932610f)), rest, splat(0.9999281f));
    return round_to_int((F32)((U32)series + ((U32)whole << 23)));
  }

  // After `= {}`, GCC keeps storing the sums to memory in the loops.
  template <int kQueries>
  static FDMTP_INLINE void clear(I32 (*sums)[2]) {
    FDMTP_UNROLL
    for (int q = 0; q < kQueries; ++q) sums[q][0] = sums[q][1] = I32{};
  }

  static const uint8_t* key_in(const KeyTile& tile, unsigned key) {
    return tile.keys[key / kKeyChunk] + key % kKeyChunk * kQuad;
  }

  // Per lane of two vectors, adds its quad of bytes times each query's four factors.
  template <int kQueries>
  static FDMTP_INLINE void add_quads(const uint8_t* left, const uint8_t* right,
                                     const int16_t* factors, int stride, I32 (*sums)[2]) {
    FDMTP_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const I16 a = (I16)(odd ? load<U16>(left) >> 8 : load<U16>(left) & 0xff);
      const I16 b = (I16)(odd ? load<U16>(right) >> 8 : load<U16>(right) & 0xff);
      FDMTP_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        const I16 pair = (I16)splat(load<int32_t>(factors + q * stride + 2 * odd));
        sums[q][0] = dot2(sums[q][0], a, pair);
        sums[q][1] = dot2(sums[q][1], b, pair);
      }
    }
  }

  void add_value(int slot, int weight, int32_t* sums) const {
    const uint8_t* quads = value_at(cache_, slot - slot % kQuad, kv_head_);
    const int shift = 8 * place_in_quad(slot % kQuad);
    for (int i = 0; i < cache_.head_dim; i += kLanes)
      store(sums + i,
            load<I32>(sums + i) + (load<I32>(quads + i * kQuad) >> shift & 0xff) * weight);
  }

  const KvCache cache_;
  const int kv_head_;
};

}  // namespace fdmtp::FDMTP_ISA
