// Where a slot's K and V live. Everything is static, so each instruction set gets its own copy.
#pragma once

#include "kernels/kernels.h"

namespace fdmtp {

static inline KvCache kv_cache(void* data, int kv_heads, int head_dim, int block_size) {
  const int value_stride = (head_dim + kValuePadding - 1) / kValuePadding * kValuePadding;
  const size_t head_stride = size_t(block_size) * (head_dim + value_stride);
  return {static_cast<uint16_t*>(data), kv_heads, head_dim, block_size, value_stride, head_stride};
}

static inline uint16_t* block_head(const KvCache& cache, int block, int kv_head) {
  return cache.data + (size_t(block) * cache.kv_heads + kv_head) * cache.head_stride;
}

// A key's elements are kKeyChunk apart, so that one vector lane can own one key.
static inline uint16_t* key_at(const KvCache& cache, int slot, int kv_head) {
  const int offset = slot % cache.block_size, lane = offset % kKeyChunk;
  return block_head(cache, slot / cache.block_size, kv_head) + (offset - lane) * cache.head_dim +
         lane;
}

static inline uint16_t* value_at(const KvCache& cache, int slot, int kv_head) {
  return block_head(cache, slot / cache.block_size, kv_head) + cache.block_size * cache.head_dim +
         slot % cache.block_size * cache.value_stride;
}

}  // namespace fdmtp
