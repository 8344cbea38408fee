// Kernels that work on one row at a time.
#pragma once

#include "../kv_layout.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

inline void rms_norm(const float* x, const float* gain, float epsilon, int size, float* out) {
  F32 squares = {};
  for (int i = 0; i < size; i += kLanes) {
    const F32 values = load_some(x + i, size - i);
    squares = fma(values, values, squares);
  }
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / size + epsilon);
  for (int i = 0; i < size; ++i) out[i] = x[i] * scale * gain[i];
}

FDMTP_INLINE uint16_t to_saturated_half(float value) {
  return to_half(min(max(value, -65504.0f), 65504.0f));
}

// Rotates Q and K in place, then stores K and V. `cos_sin` holds the cosines, then the sines.
inline void rope_and_cache(float* qkv, int heads, const float* cos_sin, const KvCache& cache,
                           int slot) {
  const int dim = cache.head_dim, half = dim / 2;
  for (int head = 0; head < heads + cache.kv_heads; ++head) {
    float* x = qkv + head * dim;
    for (int i = 0; i < half; i += kLanes) {
      const int count = half - i;
      const F32 cos = load_some(cos_sin + i, count), sin = load_some(cos_sin + half + i, count);
      const F32 first = load_some(x + i, count), second = load_some(x + half + i, count);
      store_some(x + i, first * cos - second * sin, count);
      store_some(x + half + i, second * cos + first * sin, count);
    }
  }
  for (int head = 0; head < cache.kv_heads; ++head) {
    const float* key = qkv + (heads + head) * dim;
    const float* value = key + cache.kv_heads * dim;
    uint16_t* stored_key = key_at(cache, slot, head);
    uint16_t* stored_value = value_at(cache, slot, head);
    for (int i = 0; i < dim; ++i) {
      stored_key[i * kKeyChunk] = to_saturated_half(key[i]);
      stored_value[i] = to_saturated_half(value[i]);
    }
  }
}

}  // namespace fdmtp::FDMTP_ISA
