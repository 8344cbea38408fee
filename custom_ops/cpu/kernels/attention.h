// Paged attention for the queries that share one KV head.
//
// A lane owns one key while scoring and one output element while mixing values, and softmax is
// folded over fixed tiles of logical position. So a query's result does not depend on the queries
// beside it, nor on whether its ancestors sit in their final slots or in a draft tree's. Tiles may
// be computed by different threads, as they are still folded in order.
//
// An 8-bit cache is never restored. K's steps are folded into the query, its zero points shift all
// of a query's scores alike, and V's steps and zero points are applied to the result.
#pragma once

#include "attention_float.h"
#include "attention_int8.h"

namespace fdmtp::FDMTP_ISA {

template <class Products>
class GroupAttention {
 public:
  GroupAttention(const Attention& args, QueryGroup group, float* scratch)
      : args_(args),
        cache_(args.cache),
        products_(args.cache, group.kv_head),
        group_(group),
        kv_head_(group.kv_head),
        heads_per_row_(args.heads / args.cache.kv_heads),
        count_(group.rows * heads_per_row_),
        stride_(args.cache.value_stride),
        queries_(scratch),
        outputs_(queries_ + count_ * stride_),
        mixed_(outputs_ + count_ * stride_),
        states_(reinterpret_cast<State*>(mixed_ + kMaxTileRows * stride_)) {}

  void run(QueryGroup next) {
    const int end = group_.end_key;
    load_queries();
    first_key_ = group_.first_key;
    if (first_key_ < end) {
      find_next_tile(group_, first_key_, end);
      if (count_ <= 2 * kFloatTileRows) prefetch_first_tile(end);
    }
    for (; first_key_ < end; first_key_ += kKeyTile) {
      tile_ = next_tile_;
      if (first_key_ + kKeyTile < end) {
        find_next_tile(group_, first_key_ + kKeyTile, end);
      } else {
        find_next_tile(next, next.first_key, next.end_key);
      }
      for (int query = 0; group_.tile_results && query < count_; ++query)
        result_of(query)[1] = kNoKeys;
      for (int first = 0; first < count_; first += Products::kTileQueries) {
        with_constant<Products::kTileQueries>(
            count_ - first, [&](auto n) { attend_tile<decltype(n)::value>(first); });
      }
    }
    for (int query = 0; !group_.tile_results && query < count_; ++query) write_output(query);
  }

  void merge(int query) {
    states_[query] = {-kInfinity, 0.0f};
    std::memset(outputs_ + query * stride_, 0, stride_ * sizeof(float));
    for (first_key_ = group_.first_key; first_key_ < group_.end_key; first_key_ += kKeyTile) {
      const float* result = result_of(query);
      if (result[1] != kNoKeys) fold(query, result[0], result[1], result + kTileResultHeader);
    }
    write_output(query);
  }

 private:
  static constexpr float kNoKeys = -1;  // in place of a tile's total

  struct State {
    float peak;
    float total;
    int end;
    int table_end;
  };

  int row(int query) const { return group_.first_row + query / heads_per_row_; }
  int head(int query) const { return kv_head_ * heads_per_row_ + query % heads_per_row_; }

  const float* query_of(int query) const {
    return args_.qkv + size_t(row(query)) * args_.row_width + head(query) * cache_.head_dim;
  }

  float* result_of(int query) const {
    const size_t tile = (first_key_ - group_.first_key) / kKeyTile;
    return group_.tile_results + (tile * count_ + query) * (kTileResultHeader + stride_);
  }

  int table_slot(int position) const {
    const int size = cache_.block_size;
    return group_.block_table[position / size] * size + position % size;
  }

  int ancestor_slot(int query, int position) const {
    int node = row(query);
    while (args_.positions[node] > position) node = args_.parents[node];
    return args_.slots[node];
  }

  void find_next_tile(QueryGroup group, int position, int end) {
    const int size = cache_.block_size;
    int block = position / size, offset = position % size;
    for (int chunk = 0; chunk < kTileChunks; ++chunk) {
      const uint8_t* first = block_head(cache_, group.block_table[block], group.kv_head);
      next_tile_.keys[chunk] = first + offset * cache_.key_bytes;
      next_tile_.values[chunk] = first + size * cache_.key_bytes + offset * cache_.value_bytes;
      if ((position += kKeyChunk) < end && (offset += kKeyChunk) == size) ++block, offset = 0;
    }
  }

  // Each tile fetches the next, but a thread's first group has none before it, and few queries
  // cannot hide the wait. For its later groups this finds the lines already there.
  void prefetch_first_tile(int end) const {
    const int chunks = min(kTileChunks, round_up(end - first_key_, kKeyChunk) / kKeyChunk);
    const auto fetch = [&](const uint8_t* const* firsts, int slot_bytes) {
      for (int chunk = 0; chunk < chunks; ++chunk) {
        for (int at = 0; at < kKeyChunk * slot_bytes; at += 64) prefetch<64>(firsts[chunk] + at);
      }
    };
    fetch(next_tile_.keys, cache_.key_bytes);
    fetch(next_tile_.values, cache_.value_bytes);
  }

  void load_queries() {
    const int dim = cache_.head_dim;
    const float scale = Products::kUnit * args_.score_scale;
    for (int query = 0; query < count_; ++query) {
      const float* source = query_of(query);
      float* scaled = queries_ + query * stride_;
      for (int i = 0; i < dim; ++i) scaled[i] = source[i] * scale;
      if (cache_.scales) {
        const float* steps = steps_of(cache_, false, kv_head_);
        for (int i = 0; i < dim; ++i) scaled[i] *= steps[i];
      }
      products_.prepare_query(scaled);

      const int end = args_.key_ranges[2 * row(query) + 1];
      int table_end = end;
      for (int node = row(query); args_.parents[node] >= 0; node = args_.parents[node]) {
        if (args_.slots[node] != table_slot(args_.positions[node]))
          table_end = min(table_end, args_.positions[node]);
      }
      states_[query] = {-kInfinity, 0.0f, end, table_end};
    }
    std::memset(outputs_, 0, count_ * stride_ * sizeof(float));
  }

  template <int kQueries>
  void attend_tile(int first) {
    int starts[kQueries], start = kKeyTile;
    for (int q = 0; q < kQueries; ++q) {
      starts[q] = max(0, min(args_.key_ranges[2 * row(first + q)] - first_key_, kKeyTile));
      start = min(start, starts[q]);
    }
    Visible visible[kQueries];
    int longest = start;
    for (int q = 0; q < kQueries; ++q) {
      const auto within = [&](int key) { return max(start, min(key - first_key_, kKeyTile)); };
      visible[q] = {start, within(states_[first + q].table_end), within(states_[first + q].end)};
      longest = max(longest, visible[q].end);
    }
    if (longest == start) return;
    const auto slot_of = [&](int q, int key) { return ancestor_slot(first + q, first_key_ + key); };
    const float* queries = queries_ + first * stride_;

    products_.template score<kQueries>(queries, tile_, next_tile_, start, longest, weights_);
    const int from = start / kKeyRun * kKeyRun, to = round_up(longest, kKeyRun);
    float peaks[kQueries], totals[kQueries];
    for (int q = 0; q < kQueries; ++q) {
      for (int key = visible[q].table_end; key < visible[q].end; ++key)
        weights_[q][key] = products_.score_one(queries + q * stride_, slot_of(q, key));
      // Hidden keys are overwritten, not multiplied by zero: a stale slot may hold NaN.
      for (int key = from; key < starts[q]; ++key) weights_[q][key] = -kInfinity;
      for (int key = visible[q].end; key < to; ++key) weights_[q][key] = -kInfinity;
      peaks[q] = highest(weights_[q], from, to);
    }
    for (int q = 0; q < kQueries; ++q) totals[q] = Products::weigh(weights_[q], from, to, peaks[q]);
    products_.template mix<kQueries>(tile_, next_tile_, visible, slot_of, weights_, mixed_);
    for (int q = 0; q < kQueries; ++q) {
      if (visible[q].end <= starts[q]) continue;
      const float* mixed = mixed_ + q * stride_;
      if (!group_.tile_results) {
        fold(first + q, peaks[q], totals[q], mixed);
        continue;
      }
      float* result = result_of(first + q);
      result[0] = peaks[q], result[1] = totals[q];
      std::memcpy(result + kTileResultHeader, mixed, stride_ * sizeof(float));
    }
  }

  static FDMTP_INLINE float highest(const float* scores, int from, int to) {
    F32 left = splat(-kInfinity), right = left;
    for (int key = from; key < to; key += 2 * kLanes) {
      left = max(left, load<F32>(scores + key));
      right = max(right, load<F32>(scores + key + kLanes));
    }
    return max_lane(max(left, right));
  }

  FDMTP_INLINE void fold(int query, float peak, float total, const float* mixed) {
    State& state = states_[query];
    const float higher = max(state.peak, peak);
    const F32 factors = exp(F32{state.peak - higher, peak - higher});
    const float before = factors[0], now = factors[1];
    state.peak = higher;
    state.total = state.total * before + total * now;
    float* output = outputs_ + query * stride_;
    for (int i = 0; i < cache_.head_dim; i += kLanes)
      store(output + i, load<F32>(output + i) * before + load<F32>(mixed + i) * now);
  }

  void write_output(int query) const {
    const int dim = cache_.head_dim;
    float* out = args_.out + (size_t(row(query)) * args_.heads + head(query)) * dim;
    const bool sees_keys = states_[query].total > 0;
    const float scale = sees_keys ? Products::kUnit / states_[query].total : 0.0f;
    for (int i = 0; i < dim; ++i) out[i] = outputs_[query * stride_ + i] * scale;
    if (!sees_keys) return;
    if (cache_.scales) {
      const float* steps = steps_of(cache_, true, kv_head_);
      const float* zero_points = zero_points_of(cache_, true, kv_head_);
      for (int i = 0; i < dim; ++i)
        out[i] = (out[i] - Products::kOffset - zero_points[i]) * steps[i];
    }
    if (!args_.sinks) return;
    const float share = share_beside_sink(query);
    for (int i = 0; i < dim; ++i) out[i] *= share;
  }

  // The part of the softmax that falls on real keys.
  float share_beside_sink(int query) const {
    float sink = args_.sinks[head(query)];
    if (cache_.scales) {  // The sink must shift as K's zero points shifted the scores.
      const float *source = query_of(query), *steps = steps_of(cache_, false, kv_head_);
      const float* zero_points = zero_points_of(cache_, false, kv_head_);
      for (int i = 0; i < cache_.head_dim; ++i)
        sink += source[i] * args_.score_scale * steps[i] * (Products::kOffset + zero_points[i]);
    }
    const float total = states_[query].total / Products::kPeakWeight;
    return total / (total + exp(splat(sink - states_[query].peak))[0]);
  }

  const Attention& args_;
  const KvCache cache_;
  const Products products_;
  const QueryGroup group_;
  const int kv_head_, heads_per_row_, count_, stride_;
  float* const queries_;
  float* const outputs_;
  float* const mixed_;
  State* const states_;
  int first_key_ = 0;
  KeyTile tile_, next_tile_;
  alignas(64) TileWeights weights_[kFloatTileRows];
};

template <class Body>
FDMTP_INLINE void with_group(const Attention& args, QueryGroup group, float* scratch, Body body) {
  if (args.cache.type == kInt8) return body(GroupAttention<Int8Products>(args, group, scratch));
  if (args.cache.type == kE4m3)
    return body(GroupAttention<FloatProducts<kE4m3>>(args, group, scratch));
  body(GroupAttention<FloatProducts<kFloat16>>(args, group, scratch));
}

inline void attend(const Attention& args, QueryGroup group, QueryGroup next, float* scratch) {
  with_group(args, group, scratch, [&](auto&& attention) { attention.run(next); });
}

inline void merge_tiles(const Attention& args, QueryGroup group, int query, float* scratch) {
  with_group(args, group, scratch, [&](auto&& attention) { attention.merge(query); });
}

}  // namespace fdmtp::FDMTP_ISA
