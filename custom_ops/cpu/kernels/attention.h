// Paged attention for the queries that share one KV head.
//
// A lane owns one key while scoring and one output element while mixing values, and softmax is
// folded over fixed tiles of logical position. So a query's result does not depend on the queries
// beside it, nor on whether its ancestors sit in their final slots or in a draft tree's.
#pragma once

#include "../kv_layout.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

class GroupAttention {
 public:
  GroupAttention(const Attention& args, QueryGroup group, int kv_head, float* scratch)
      : args_(args),
        cache_(args.cache),
        group_(group),
        kv_head_(kv_head),
        heads_per_row_(args.heads / args.cache.kv_heads),
        count_(group.rows * heads_per_row_),
        stride_(args.cache.value_stride),
        queries_(scratch),
        outputs_(queries_ + count_ * stride_),
        mixed_(outputs_ + count_ * stride_),
        states_(reinterpret_cast<State*>(mixed_ + kMaxTileRows * stride_)) {}

  void run() {
    const int start = args_.key_ranges[2 * group_.first_row], end = load_queries();
    for (tile_ = start / kKeyTile * kKeyTile; tile_ < end; tile_ += kKeyTile) {
      for (int first = 0; first < count_; first += kFloatTileRows) {
        with_constant<kFloatTileRows>(count_ - first, [&](auto n) {
          attend_tile<decltype(n)::value>(first, max(start, tile_));
        });
      }
    }
    for (int query = 0; query < count_; ++query) {
      float* out = args_.out + (size_t(row(query)) * args_.heads + head(query)) * cache_.head_dim;
      const float scale = states_[query].total > 0 ? 1.0f / states_[query].total : 0.0f;
      for (int i = 0; i < cache_.head_dim; ++i) out[i] = outputs_[query * stride_ + i] * scale;
    }
  }

 private:
  struct State {
    float peak;
    float total;
    int end;
    int table_end;  // keys from here on are tree nodes that the block table does not lead to
  };

  int row(int query) const { return group_.first_row + query / heads_per_row_; }
  int head(int query) const { return kv_head_ * heads_per_row_ + query % heads_per_row_; }

  int table_slot(int position) const {
    const int size = cache_.block_size;
    return group_.block_table[position / size] * size + position % size;
  }

  int slot(int query, int position) const {
    if (position < states_[query].table_end) return table_slot(position);
    int node = row(query);
    while (args_.positions[node] > position) node = args_.parents[node];
    return args_.slots[node];
  }

  // Returns the end of the longest key range.
  int load_queries() {
    const int dim = cache_.head_dim, row_width = (args_.heads + 2 * cache_.kv_heads) * dim;
    const float scale = 1.0f / __builtin_sqrtf(dim);
    int longest = 0;
    for (int query = 0; query < count_; ++query) {
      const float* source = args_.qkv + size_t(row(query)) * row_width + head(query) * dim;
      for (int i = 0; i < dim; ++i) queries_[query * stride_ + i] = source[i] * scale;
      const int end = args_.key_ranges[2 * row(query) + 1];
      int table_end = end;
      for (int node = row(query); args_.parents[node] >= 0; node = args_.parents[node]) {
        if (args_.slots[node] != table_slot(args_.positions[node]))
          table_end = min(table_end, args_.positions[node]);
      }
      states_[query] = {-kInfinity, 0.0f, end, table_end};
      longest = max(longest, end);
    }
    std::memset(outputs_, 0, count_ * stride_ * sizeof(float));
    return longest;
  }

  template <int kQueries>
  void attend_tile(int first, int start) {
    int ends[kQueries], longest = 0, shared_end = tile_ + kKeyTile;
    for (int q = 0; q < kQueries; ++q) {
      ends[q] = min(states_[first + q].end, tile_ + kKeyTile);
      longest = max(longest, ends[q]);
      shared_end = min(shared_end, states_[first + q].table_end);
    }
    if (longest <= start) return;
    shared_end = max(shared_end, start);

    score<kQueries>(first, start, longest);
    float peaks[kQueries], totals[kQueries];
    for (int q = 0; q < kQueries; ++q) {
      for (int key = max(start, states_[first + q].table_end); key < ends[q]; ++key)
        weights_[q][key - tile_] = score_one(first + q, slot(first + q, key));
      softmax(weights_[q], start - tile_, ends[q] - tile_, peaks[q], totals[q]);
    }
    mix<kQueries>(start, shared_end);
    for (int q = 0; q < kQueries; ++q) {
      if (ends[q] <= start) continue;
      for (int key = shared_end; key < ends[q]; ++key)
        mix_one(weights_[q][key - tile_], slot(first + q, key), mixed_ + q * stride_);
      fold(first + q, peaks[q], totals[q], mixed_ + q * stride_);
    }
  }

  template <int kQueries>
  void score(int first, int start, int end) {
    const float* queries = queries_ + first * stride_;
    for (int key = start / (2 * kLanes) * (2 * kLanes); key < end; key += 2 * kLanes) {
      const uint16_t* left = key_at(cache_, table_slot(key), kv_head_);
      const uint16_t* right =
          key + kLanes < end ? key_at(cache_, table_slot(key + kLanes), kv_head_) : left;
      // The values are needed next, and this loop leaves the memory bus idle.
      const uint16_t* values = value_at(cache_, table_slot(key), kv_head_);
      F32 sums[kQueries][2] = {};
      for (int i = 0; i < cache_.head_dim; ++i) {
        __builtin_prefetch(values + i * 2 * kLanes, 0, 2);
        const F32 a = load_half(left + i * kKeyChunk), b = load_half(right + i * kKeyChunk);
        FDMTP_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          const F32 x = splat(queries[q * stride_ + i]);
          sums[q][0] = fma(a, x, sums[q][0]);
          sums[q][1] = fma(b, x, sums[q][1]);
        }
      }
      FDMTP_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        store(weights_[q] + key - tile_, sums[q][0]);
        store(weights_[q] + key - tile_ + kLanes, sums[q][1]);
      }
    }
  }

  // Scores a whole vector of keys and keeps one, so that the arithmetic is that of score().
  float score_one(int query, int slot) const {
    const int lane = slot % kLanes;
    const uint16_t* keys = key_at(cache_, slot - lane, kv_head_);
    F32 sum = {};
    for (int i = 0; i < cache_.head_dim; ++i)
      sum = fma(load_half(keys + i * kKeyChunk), splat(queries_[query * stride_ + i]), sum);
    return sum[lane];
  }

  // Hidden keys are overwritten, not multiplied by zero: a stale slot may hold NaN.
  static void softmax(float* weights, int start, int end, float& peak, float& total) {
    const int first = start / kLanes * kLanes;
    F32 peaks = splat(-kInfinity), totals = {};
    for (int i = first; i < end; i += kLanes) {
      F32 scores = load<F32>(weights + i);
      if (i < start || i + kLanes > end) {
        const I32 keys = lane_numbers() + i;
        scores = (keys >= start) & (keys < end) ? scores : splat(-kInfinity);
        store(weights + i, scores);
      }
      peaks = max(peaks, scores);
    }
    peak = max_lane(peaks);
    for (int i = first; i < end; i += kLanes) {
      const F32 exponentials = exp(load<F32>(weights + i) - peak);
      store(weights + i, exponentials);
      totals += exponentials;
    }
    total = sum_lanes(totals);
  }

  template <int kQueries>
  void mix(int start, int end) {
    for (int i = 0; i < cache_.head_dim; i += 2 * kLanes) {
      F32 sums[kQueries][2] = {};
      for (int key = start; key < end;) {
        const uint16_t* value = value_at(cache_, table_slot(key), kv_head_) + i;
        const int block_end = min(end, round_up(key + 1, cache_.block_size));
        for (; key < block_end; ++key, value += stride_) {
          const F32 a = load_half(value), b = load_half(value + kLanes);
          FDMTP_UNROLL
          for (int q = 0; q < kQueries; ++q) {
            const F32 weight = splat(weights_[q][key - tile_]);
            sums[q][0] = fma(a, weight, sums[q][0]);
            sums[q][1] = fma(b, weight, sums[q][1]);
          }
        }
      }
      FDMTP_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        store(mixed_ + q * stride_ + i, sums[q][0]);
        store(mixed_ + q * stride_ + i + kLanes, sums[q][1]);
      }
    }
  }

  void mix_one(float weight, int slot, float* mixed) const {
    const uint16_t* value = value_at(cache_, slot, kv_head_);
    for (int i = 0; i < cache_.head_dim; i += kLanes)
      store(mixed + i, fma(load_half(value + i), splat(weight), load<F32>(mixed + i)));
  }

  void fold(int query, float peak, float total, const float* mixed) {
    State& state = states_[query];
    const float highest = max(state.peak, peak);
    const F32 factors = exp(F32{state.peak - highest, peak - highest});
    const float before = factors[0], now = factors[1];
    state.peak = highest;
    state.total = state.total * before + total * now;
    float* output = outputs_ + query * stride_;
    for (int i = 0; i < cache_.head_dim; i += kLanes)
      store(output + i, load<F32>(output + i) * before + load<F32>(mixed + i) * now);
  }

  const Attention& args_;
  const KvCache cache_;
  const QueryGroup group_;
  const int kv_head_, heads_per_row_, count_, stride_;
  float* const queries_;
  float* const outputs_;
  float* const mixed_;
  State* const states_;
  int tile_ = 0;
  alignas(64) float weights_[kFloatTileRows][kKeyTile];
};

inline void attend(const Attention& args, QueryGroup group, int kv_head, float* scratch) {
  GroupAttention(args, group, kv_head, scratch).run();
}

}  // namespace fdmtp::FDMTP_ISA
