// MXFP4 weights, which keep their published codes. A code is an E2M1 number, so twice its value is
// an integer, and the int8 products apply after a look-up. A group's scale is a power of two.
#pragma once

#include "simd.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kMxfp4GroupSize = 32;

// As it comes in: two codes in a byte, the first in the low half.
struct Mxfp4Group {
  uint8_t codes[kMxfp4GroupSize / 2];
  uint8_t exponent;
};

constexpr uint8_t stored_mxfp4_level(int code) {
  constexpr int kDoubled[8] = {0, 1, 2, 3, 4, 6, 8, 12};
  return 128 + (code < 8 ? kDoubled[code] : -kDoubled[code - 8]);
}

// The exponents are biased as a float's are.
FDMTP_INLINE F32 load_powers_of_two(const uint8_t* exponents) {
#if defined(FDMTP_ISA_AVX512)
  return (F32)((I32)_mm512_cvtepu8_epi32(load<__m128i>(exponents)) << 23);
#elif defined(FDMTP_ISA_AVX2)
  return (F32)((I32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(exponents))) << 23);
#else
  return (F32)(I32{exponents[0], exponents[1], exponents[2], exponents[3]} << 23);
#endif
}

}  // namespace fdmtp::FDMTP_ISA
