// What simd.h asks for, in AVX-512 and AVX2.
#pragma once

#include <immintrin.h>

#include "vectors.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kDot4Zero = 0;

#if defined(FDMTP_512_BITS)

FDMTP_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
FDMTP_INLINE bool any(I32 mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
FDMTP_INLINE F32 load_half(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
FDMTP_INLINE I32 load_bytes(const void* from) {
  return (I32)_mm512_cvtepi8_epi32(load<__m128i>(from));
}
FDMTP_INLINE F32 load_e4m3(const void* from) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
  return _mm512_cvtph_ps(shifted & _mm256_set1_epi16(kE4m3InHalf));
}
FDMTP_INLINE I16 narrow(I32 a, I32 b) {
  const __m512i order = {0, 2, 4, 6, 1, 3, 5, 7};
  return (I16)_mm512_permutexvar_epi64(order, _mm512_packs_epi32((__m512i)a, (__m512i)b));
}
FDMTP_INLINE uint16_t to_half(float value) { return _cvtss_sh(value, 0); }
FDMTP_INLINE I32 look_up(I32 table, I32 codes) {
  return (I32)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}

#ifdef FDMTP_HAS_VNNI
constexpr bool kPairSumsSaturate = false;
FDMTP_INLINE I32 dot2(I32 sum, I16 a, I16 b) {
  return (I32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
FDMTP_INLINE I32 dot4(I32 sum, I32 u, I32 s) {
  return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)u, (__m512i)s);
}
#else
#define FDMTP_ADDS_PAIRS
FDMTP_INLINE I16 pair_sums(I32 u, I32 s) {
  return (I16)_mm512_maddubs_epi16((__m512i)u, (__m512i)s);
}
FDMTP_INLINE I32 pair_sums(I16 a, I16 b) { return (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#endif

#ifdef FDMTP_HAS_BF16_DOT
FDMTP_INLINE F32 dot2(F32 sum, I32 a, I32 b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
FDMTP_INLINE I32 join_first(I32 lows, I32 highs) {
  return (I32)_mm512_unpacklo_epi8((__m512i)lows, (__m512i)highs);
}
FDMTP_INLINE I32 join_last(I32 lows, I32 highs) {
  return (I32)_mm512_unpackhi_epi8((__m512i)lows, (__m512i)highs);
}
#endif

#elif defined(FDMTP_ISA_AVX2)

#define FDMTP_ADDS_PAIRS
FDMTP_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
FDMTP_INLINE bool any(I32 mask) { return _mm256_movemask_ps((__m256)mask); }
FDMTP_INLINE F32 load_half(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
FDMTP_INLINE I32 load_bytes(const void* from) {
  return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}
FDMTP_INLINE I16 pair_sums(I32 u, I32 s) {
  return (I16)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
}
FDMTP_INLINE F32 load_e4m3(const void* from) {
  const __m128i codes = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
  return _mm256_cvtph_ps(_mm_slli_epi16(codes, 7) & _mm_set1_epi16(kE4m3InHalf));
}
FDMTP_INLINE uint16_t to_half(float value) { return _cvtss_sh(value, 0); }
FDMTP_INLINE I16 narrow(I32 a, I32 b) {
  return (I16)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)a, (__m256i)b), 0xd8);
}
FDMTP_INLINE I32 pair_sums(I16 a, I16 b) { return (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
FDMTP_INLINE I32 look_up(I32 table, I32 codes) {
  return (I32)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

#endif

// Without VNNI, a product is made of sums of pairs.
#ifdef FDMTP_ADDS_PAIRS
constexpr bool kPairSumsSaturate = true;
FDMTP_INLINE I32 dot2(I32 sum, I16 a, I16 b) {
  // Left to itself the compiler regroups the additions, or copies the sums between registers.
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(pair_sums(a, b)));
  return sum;
}
FDMTP_INLINE I32 dot4(I32 sum, I32 u, I32 s) { return dot2(sum, pair_sums(u, s), I16{} + 1); }
#endif

}  // namespace fdmtp::FDMTP_ISA
