// What attention hands to the arithmetic of a cache type. Keys count from the tile's first.
#pragma once

#include "../kv_layout.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kTileChunks = kKeyTile / kKeyChunk;
// Softmax takes keys in runs of whole chunks and whole pairs of vectors.
constexpr int kKeyRun = 2 * kLanes > kKeyChunk ? 2 * kLanes : kKeyChunk;

// Entries past the last chunk in use repeat it, so that a whole vector can always be read.
struct KeyTile {
  const uint8_t* keys[kTileChunks];
  const uint8_t* values[kTileChunks];
};

// A query sees the keys [start, end). From table_end on they are tree nodes, which the block table
// does not lead to. Queries that are mixed together have their earliest start, and weigh by 0 the
// keys before their own.
struct Visible {
  int start;
  int table_end;
  int end;
};

using TileWeights = float[kKeyTile];

// Scoring prefetches the next tile's keys, and mixing its values. Both go in address order, or the
// processor's own prefetcher would not join in.
template <int kBytes>
FDMTP_INLINE void prefetch(const uint8_t* first) {
  FDMTP_UNROLL
  for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(first + line, 0, 2);
}

FDMTP_INLINE const uint8_t* keys_ahead(const KvCache& cache, const KeyTile& next, unsigned key) {
  return next.keys[key / kKeyChunk] + key % kKeyChunk * cache.key_bytes;
}

// Mixing passes over a tile once for every two vectors of a V row. This is what the pass that
// starts at `element` prefetches while it is at `chunk`.
FDMTP_INLINE const uint8_t* values_ahead(const KvCache& cache, const KeyTile& next,
                                         unsigned element, unsigned chunk) {
  const unsigned ahead = element * kTileChunks + chunk * 2 * kLanes, stride = cache.value_stride;
  return next.values[ahead / stride] + ahead % stride * kKeyChunk * element_bytes(cache.type);
}

}  // namespace fdmtp::FDMTP_ISA
