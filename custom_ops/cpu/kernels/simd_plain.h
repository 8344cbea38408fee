// What simd.h asks for, in whatever the compiler makes of generic vectors.
#pragma once

#include "vectors.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kDot4Zero = 0;
constexpr bool kPairSumsSaturate = false;
FDMTP_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
FDMTP_INLINE bool any(I32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// fp16 and fp32 differ by 2^112 once their mantissas are aligned.
FDMTP_INLINE F32 from_half(U32 bits) {
  return (F32)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
}

FDMTP_INLINE F32 load_half(const void* from) {
  const auto* halves = static_cast<const uint16_t*>(from);
  return from_half(U32{halves[0], halves[1], halves[2], halves[3]});
}

FDMTP_INLINE I32 load_bytes(const void* from) {
  const auto* bytes = static_cast<const int8_t*>(from);
  return I32{bytes[0], bytes[1], bytes[2], bytes[3]};
}

FDMTP_INLINE F32 load_e4m3(const void* from) {
  return from_half((U32)load_bytes(from) << 7 & kE4m3InHalf);
}

FDMTP_INLINE I16 narrow(I32 a, I32 b) {
  I16 both = {};
  for (int i = 0; i < kLanes; ++i) both[i] = a[i], both[kLanes + i] = b[i];
  return both;
}

FDMTP_INLINE I32 dot2(I32 sum, I16 a, I16 b) {
  const auto low = [](I16 x) { return (I32)((U32)x << 16) >> 16; };
  return sum + low(a) * low(b) + ((I32)a >> 16) * ((I32)b >> 16);
}

FDMTP_INLINE uint16_t to_half(float value) {
  const float scaled = value * 0x1p-112f;
  const uint32_t bits = load<uint32_t>(&scaled), magnitude = bits & 0x7fffffff;
  return (bits >> 16 & 0x8000) | (magnitude + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

FDMTP_INLINE I32 look_up(I32 table, I32 codes) {
  typedef uint8_t U8 __attribute__((vector_size(16)));
  U8 found = {};
  for (int i = 0; i < 16; ++i) found[i] = ((U8)table)[((U8)codes)[i] & 15];
  return (I32)found;
}

// Single products fit 16 bits, the widest multiplication that every vector unit has.
FDMTP_INLINE I32 dot4(I32 sum, I32 u, I32 s) {
  const I32 low = (I32)((I16)((U16)u & 0xff) * ((I16)((U16)s << 8) >> 8));
  const I32 high = (I32)((I16)((U16)u >> 8) * ((I16)s >> 8));
  return sum + (low >> 16) + ((I32)((U32)low << 16) >> 16) + (high >> 16) +
         ((I32)((U32)high << 16) >> 16);
}

}  // namespace fdmtp::FDMTP_ISA
