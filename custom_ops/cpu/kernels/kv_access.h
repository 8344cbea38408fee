// Writes one slot of a KV cache, and reads it back.
#pragma once

#include "../kv_layout.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

constexpr float kHalfBound = 65504;

template <KvType kType, bool kIsValue>
int write_head(const KvCache& cache, int slot, int kv_head, const float* x) {
  uint8_t* stored = (kIsValue ? value_at : key_at)(cache, slot, kv_head);
  const int dim = cache.head_dim;
  int clipped = 0;
  if constexpr (kType == kFloat16) {
    for (int i = 0; i < dim; ++i)
      store(stored + element_offset(kType, kIsValue, i), to_half(saturate(x[i], kHalfBound)));
  } else {
    const float* steps = steps_of(cache, kIsValue, kv_head);
    const float* zero_points = zero_points_of(cache, kIsValue, kv_head);
    // Encoding apart from scattering lets the compiler vectorise it.
    constexpr int kRun = 64;
    for (int first = 0; first < dim; first += kRun) {
      const int count = min(kRun, dim - first);
      uint32_t codes[kRun];
      for (int i = 0; i < count; ++i) {
        const float scaled = x[first + i] / steps[first + i] + zero_points[first + i];
        clipped += is_clipped(kType, scaled);
        codes[i] = kType == kInt8 ? encode_int8(scaled) : encode_e4m3(scaled);
      }
      for (int i = 0; i < count; ++i) stored[element_offset(kType, kIsValue, first + i)] = codes[i];
    }
  }
  return clipped;
}

template <KvType kType>
int write_slot(const KvCache& cache, int slot, const float* kv) {
  int clipped = 0;
  for (int head = 0; head < cache.kv_heads; ++head) {
    const float* key = kv + head * cache.head_dim;
    clipped += write_head<kType, false>(cache, slot, head, key);
    clipped += write_head<kType, true>(cache, slot, head, key + cache.kv_heads * cache.head_dim);
  }
  return clipped;
}

inline int write_kv(const KvCache& cache, int slot, const float* kv) {
  if (cache.type == kInt8) return write_slot<kInt8>(cache, slot, kv);
  if (cache.type == kE4m3) return write_slot<kE4m3>(cache, slot, kv);
  return write_slot<kFloat16>(cache, slot, kv);
}

inline void read_kv(const KvCache& cache, int slot, float* kv) {
  for (int is_value = 0; is_value < 2; ++is_value) {
    for (int head = 0; head < cache.kv_heads; ++head) {
      const uint8_t* stored = (is_value ? value_at : key_at)(cache, slot, head);
      for (int i = 0; i < cache.head_dim; ++i, ++kv) {
        const uint8_t* element = stored + element_offset(cache.type, is_value, i);
        if (cache.type == kFloat16) {
          const uint16_t halves[kLanes] = {load<uint16_t>(element)};
          *kv = load_half(halves)[0];
          continue;
        }
        const float code = cache.type == kInt8 ? decode_int8(*element) : decode_e4m3(*element);
        *kv =
            (code - zero_points_of(cache, is_value, head)[i]) * steps_of(cache, is_value, head)[i];
      }
    }
  }
}

}  // namespace fdmtp::FDMTP_ISA
