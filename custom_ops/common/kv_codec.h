// One value of an 8-bit KV cache, free of any device or framework.
// A value x is stored as the code nearest to x / step + zero point.
// Everything is static, so each instruction set gets its own copy.
#pragma once

#include <cstdint>
#include <cstring>

#include "shared.h"

namespace fdmtp {

enum KvType { kFloat16, kInt8, kE4m3 };

constexpr float kInt8Bound = 127, kE4m3Bound = 448;
// int8 is stored unsigned.
constexpr int kInt8Offset = 128;

template <class To, class From>
FDMTP_SHARED static inline To same_bits(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

// NaN becomes -bound, so a cache holds only finite values.
FDMTP_SHARED static inline float saturate(float x, float bound) {
  x = x > -bound ? x : -bound;
  return x < bound ? x : bound;
}

// Whether rounding alone would not have brought x within the type's range.
FDMTP_SHARED static inline bool is_clipped(KvType type, float x) {
  return !(__builtin_fabsf(x) <= (type == kInt8 ? kInt8Bound + 0.5f : kE4m3Bound + 16));
}

// Adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the low bits.
FDMTP_SHARED static inline uint8_t encode_int8(float x) {
  return same_bits<uint32_t>(saturate(x, kInt8Bound) + 0x1.8p23f) + kInt8Offset;
}

FDMTP_SHARED static inline uint8_t encode_e4m3(float x) {
  const uint32_t bits = same_bits<uint32_t>(saturate(x, kE4m3Bound)), size = bits & 0x7fffffff;
  // Below 2^-6, codes count units of 2^-9, which is the last place of a float at 2^14.
  const uint32_t subnormal = same_bits<uint32_t>(same_bits<float>(size) + 0x1p14f) & 0xf;
  const uint32_t normal = (size + 0x7ffff + (size >> 20 & 1) - (120u << 23)) >> 20;
  return (bits >> 24 & 0x80) | (size < 121u << 23 ? subnormal : normal);
}

FDMTP_SHARED static inline float decode_int8(uint8_t code) { return code - kInt8Offset; }

FDMTP_SHARED static inline float decode_e4m3(uint8_t code) {
  return same_bits<float>(uint32_t(code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f;
}

}  // namespace fdmtp
