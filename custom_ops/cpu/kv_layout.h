// Where a slot's K and V live. Everything is static, so each instruction set gets its own copy.
//
// A cache is indexed [block][kv head], each holding K and then V. K is transposed in chunks of
// kKeyChunk keys, so that a vector lane can own a key; in V a lane owns an element. For int8 a lane
// holds a quad of what it adds over: four elements of a key, or one element of four values.
#pragma once

#include "kernels/kernels.h"

namespace fdmtp {

constexpr int kQuad = 4;

static inline int element_bytes(KvType type) { return type == kFloat16 ? 2 : 1; }

static inline KvCache kv_cache(void* data, KvType type, int kv_heads, int head_dim, int block_size,
                               int latent_rank, const float* scales) {
  const int key_padding = type == kInt8 ? kQuad : 1;
  const int key_bytes = latent_rank ? 0 : (head_dim + key_padding - 1) / key_padding * key_padding;
  const int value_stride = (head_dim + kValuePadding - 1) / kValuePadding * kValuePadding;
  return {static_cast<uint8_t*>(data),
          type,
          kv_heads,
          head_dim,
          block_size,
          key_bytes * element_bytes(type),
          value_stride * element_bytes(type),
          value_stride,
          scales,
          latent_rank};
}

static inline size_t head_bytes(const KvCache& cache) {
  return size_t(cache.block_size) * (cache.key_bytes + cache.value_bytes);
}

// A quad is stored in the order 0, 2, 1, 3: its even bytes are then its first pair.
static inline int place_in_quad(int index) { return (index & 1) << 1 | (index >> 1 & 1); }

static inline uint8_t* block_head(const KvCache& cache, int block, int kv_head) {
  return cache.data + (size_t(block) * cache.kv_heads + kv_head) * head_bytes(cache);
}

static inline uint8_t* key_at(const KvCache& cache, int slot, int kv_head) {
  const int offset = slot % cache.block_size, lane = offset % kKeyChunk;
  return block_head(cache, slot / cache.block_size, kv_head) + (offset - lane) * cache.key_bytes +
         lane * (cache.type == kInt8 ? kQuad : element_bytes(cache.type));
}

static inline uint8_t* value_at(const KvCache& cache, int slot, int kv_head) {
  const int offset = slot % cache.block_size, place = cache.type == kInt8 ? offset % kQuad : 0;
  return block_head(cache, slot / cache.block_size, kv_head) + cache.block_size * cache.key_bytes +
         (offset - place) * cache.value_bytes + place_in_quad(place);
}

static inline uint8_t* latent_at(const KvCache& cache, int slot) {
  return cache.data + size_t(slot) * cache.value_bytes;
}

// The values that a slot holds.
static inline int slot_width(const KvCache& cache) {
  return (cache.latent_rank ? 1 : 2) * cache.kv_heads * cache.head_dim;
}

// The bytes from key_at() or value_at() to an element.
static inline int element_offset(KvType type, bool is_value, int element) {
  if (type != kInt8) return element * element_bytes(type) * (is_value ? 1 : kKeyChunk);
  return is_value ? element * kQuad : element / kQuad * kQuad * kKeyChunk + place_in_quad(element);
}

static inline const float* steps_of(const KvCache& cache, bool is_value, int kv_head) {
  return cache.scales + (is_value * cache.kv_heads + kv_head) * cache.head_dim;
}

static inline const float* zero_points_of(const KvCache& cache, bool is_value, int kv_head) {
  return steps_of(cache, is_value, kv_head) + 2 * cache.kv_heads * cache.head_dim;
}

}  // namespace fdmtp
