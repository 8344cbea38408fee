// Attention's products over an fp16 or FP8 cache, whose elements are widened to fp32 as they load.
#pragma once

#include "key_tile.h"

namespace fdmtp::FDMTP_ISA {

template <KvType kType>
class FloatProducts {
 public:
  // A loaded element times kUnit, less kOffset, is its code.
  static constexpr float kUnit = kType == kE4m3 ? kE4m3Shift : 1, kOffset = 0;
  static constexpr float kPeakWeight = 1;
  static constexpr int kTileQueries = kFloatTileRows;

  FloatProducts(const KvCache& cache, int kv_head) : cache_(cache), kv_head_(kv_head) {}

  void prepare_query(float*) const {}

  template <int kQueries>
  void score(const float* queries, const KeyTile& tile, const KeyTile& next, int start, int end,
             TileWeights* scores) const {
    const int stride = cache_.value_stride;
    for (int key = start / (2 * kLanes) * (2 * kLanes); key < end; key += 2 * kLanes) {
      const uint8_t *left = key_in(tile, key), *right = key_in(tile, key + kLanes);
      const uint8_t* ahead = keys_ahead(cache_, next, key);
      F32 sums[kQueries][2] = {};
      for (int i = 0; i < cache_.head_dim; ++i) {
        prefetch<2 * kLanes * kBytes>(ahead + i * 2 * kLanes * kBytes);
        const F32 a = widen(left + i * kKeyChunk * kBytes),
                  b = widen(right + i * kKeyChunk * kBytes);
        FDMTP_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          const F32 x = splat(queries[q * stride + i]);
          sums[q][0] = fma(a, x, sums[q][0]);
          sums[q][1] = fma(b, x, sums[q][1]);
        }
      }
      FDMTP_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        store(scores[q] + key, sums[q][0]);
        store(scores[q] + key + kLanes, sums[q][1]);
      }
    }
  }

  // Scores a whole vector of keys and keeps one, so that the arithmetic is that of score().
  float score_one(const float* query, int slot) const {
    const int lane = slot % kLanes;
    const uint8_t* keys = key_at(cache_, slot - lane, kv_head_);
    F32 sum = {};
    for (int i = 0; i < cache_.head_dim; ++i)
      sum = fma(widen(keys + i * kKeyChunk * kBytes), splat(query[i]), sum);
    return sum[lane];
  }

  // Turns scores into weights, and returns their sum.
  static float weigh(float* scores, int from, int to, float peak) {
    F32 totals = {};
    for (int key = from; key < to; key += kLanes) {
      const F32 weights = exp(load<F32>(scores + key) - peak);
      store(scores + key, weights);
      totals += weights;
    }
    return sum_lanes(totals);
  }

  // A stale slot may hold NaN, so only the keys that all queries see are mixed together.
  template <int kQueries, class SlotOf>
  void mix(const KeyTile& tile, const KeyTile& next, const Visible* visible, SlotOf slot_of,
           const TileWeights* weights, float* mixed) const {
    const int stride = cache_.value_stride, start = visible[0].start;
    int shared_end = kKeyTile;
    for (int q = 0; q < kQueries; ++q) shared_end = min(shared_end, visible[q].table_end);
    for (int i = 0; i < cache_.head_dim; i += 2 * kLanes) {
      F32 sums[kQueries][2] = {};
      for (int key = start; key < shared_end;) {
        const uint8_t* value = value_in(tile, key) + i * kBytes;
        const uint8_t* ahead = values_ahead(cache_, next, i, key / kKeyChunk);
        const int chunk_end = min(shared_end, round_up(key + 1, kKeyChunk));
        for (; key < chunk_end; ++key, value += cache_.value_bytes, ahead += 2 * kLanes * kBytes) {
          prefetch<2 * kLanes * kBytes>(ahead);
          const F32 a = widen(value), b = widen(value + kLanes * kBytes);
          FDMTP_UNROLL
          for (int q = 0; q < kQueries; ++q) {
            const F32 weight = splat(weights[q][key]);
            sums[q][0] = fma(a, weight, sums[q][0]);
            sums[q][1] = fma(b, weight, sums[q][1]);
          }
        }
      }
      FDMTP_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        store(mixed + q * stride + i, sums[q][0]);
        store(mixed + q * stride + i + kLanes, sums[q][1]);
      }
    }
    for (int q = 0; q < kQueries; ++q) {
      for (int key = shared_end; key < visible[q].end; ++key) {
        const uint8_t* value = key < visible[q].table_end
                                   ? value_in(tile, key)
                                   : value_at(cache_, slot_of(q, key), kv_head_);
        float* sums = mixed + q * stride;
        for (int i = 0; i < cache_.head_dim; i += kLanes)
          store(sums + i,
                fma(widen(value + i * kBytes), splat(weights[q][key]), load<F32>(sums + i)));
      }
    }
  }

 private:
  static constexpr int kBytes = kType == kFloat16 ? 2 : 1;

  static FDMTP_INLINE F32 widen(const uint8_t* from) {
    return kType == kFloat16 ? load_half(from) : load_e4m3(from);
  }

  static const uint8_t* key_in(const KeyTile& tile, unsigned key) {
    return tile.keys[key / kKeyChunk] + key % kKeyChunk * kBytes;
  }

  const uint8_t* value_in(const KeyTile& tile, unsigned key) const {
    return tile.values[key / kKeyChunk] + key % kKeyChunk * cache_.value_bytes;
  }

  const KvCache cache_;
  const int kv_head_;
};

}  // namespace fdmtp::FDMTP_ISA
