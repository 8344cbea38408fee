// What simd.h asks for, in NEON with its dot products.
#pragma once

#include <arm_neon.h>

#include "vectors.h"

namespace fdmtp::FDMTP_ISA {

constexpr bool kPairSumsSaturate = false;

FDMTP_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
FDMTP_INLINE bool any(I32 mask) { return vmaxvq_u32((U32)mask); }
FDMTP_INLINE F32 load_half(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
FDMTP_INLINE uint16_t to_half(float value) {
  const __fp16 half = value;
  return load<uint16_t>(&half);
}

FDMTP_INLINE int16x4_t load_shorts(const void* from) {
  return vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)))));
}
FDMTP_INLINE I32 load_bytes(const void* from) { return vmovl_s16(load_shorts(from)); }
FDMTP_INLINE F32 load_e4m3(const void* from) {
  const uint16x4_t shifted = vshl_n_u16(vreinterpret_u16_s16(load_shorts(from)), 7);
  return vcvt_f32_f16(vreinterpret_f16_u16(shifted & kE4m3InHalf));
}

FDMTP_INLINE I16 narrow(I32 a, I32 b) { return vuzp1q_s16((I16)a, (I16)b); }
FDMTP_INLINE I32 dot2(I32 sum, I16 a, I16 b) {
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
FDMTP_INLINE I32 look_up(I32 table, I32 codes) {
  return (I32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}

#ifdef FDMTP_ISA_NEON_I8MM
constexpr int kDot4Zero = 0;
FDMTP_INLINE I32 dot4(I32 sum, I32 u, I32 s) {
  return vusdotq_s32(sum, (uint8x16_t)u, (int8x16_t)s);
}
#else
// Both sides must be signed. A tile's rows share the flip of the top bit.
constexpr int kDot4Zero = 128;
FDMTP_INLINE I32 dot4(I32 sum, I32 u, I32 s) {
  return vdotq_s32(sum, (int8x16_t)((U32)u ^ 0x80808080), (int8x16_t)s);
}
#endif

#ifdef FDMTP_HAS_BF16_DOT
FDMTP_INLINE F32 dot2(F32 sum, I32 a, I32 b) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_s32(a), vreinterpretq_bf16_s32(b));
}
FDMTP_INLINE I32 join_first(I32 lows, I32 highs) {
  return (I32)vzip1q_u8((uint8x16_t)lows, (uint8x16_t)highs);
}
FDMTP_INLINE I32 join_last(I32 lows, I32 highs) {
  return (I32)vzip2q_u8((uint8x16_t)lows, (uint8x16_t)highs);
}
#endif

}  // namespace fdmtp::FDMTP_ISA
