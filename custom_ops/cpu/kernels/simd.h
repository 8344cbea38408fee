// The vector vocabulary of the kernels, and the only code that differs between instruction sets.
// The kernels avoid standard-library templates: the linker keeps one copy of each, which could be
// one compiled for instructions that the machine lacks.
#pragma once

#include "vectors.h"

// Each set provides:
//   fma(a, b, c)       a * b + c
//   any(mask)          whether a lane is set
//   load_half(p)       kLanes fp16 values as floats
//   load_bytes(p)      kLanes signed bytes as integers
//   load_e4m3(p)       kLanes FP8 values as floats, divided by kE4m3Shift
//   to_half(x)         one finite float in fp16's range, rounded to nearest even
//   dot4(sum, u, s)    per lane, sum + the products of four unsigned bytes, less kDot4Zero,
//                      and four signed ones
//   narrow(a, b)       two vectors of values that fit int16, as one
//   dot2(sum, a, b)    per lane, sum + the products of two pairs of int16 values
//   look_up(t, codes)  each byte's code, from 0 to 15, replaced by that byte of its 16 in t
// kPairSumsSaturate says that dot4 adds neighbouring products in 16 bits.
// With FDMTP_HAS_BF16_DOT, it also provides:
//   dot2(sum, a, b)    per lane, a float sum + the products of two pairs of bf16 values
//   join_first(l, h)   the first eight of every 16 low and high bytes, as 16-bit values
//   join_last(l, h)    the last eight
#if defined(FDMTP_512_BITS) || defined(FDMTP_ISA_AVX2)
#include "simd_x86.h"
#elif defined(FDMTP_NEON)
#include "simd_neon.h"
#else
#include "simd_plain.h"
#endif

namespace fdmtp::FDMTP_ISA {

// A run of dot4. `kFitsInt16` says that so does each lane's sum over all even or all odd pairs.
template <bool kFitsInt16>
struct ByteSums {
  I32 sums;
  FDMTP_INLINE void add(I32 u, I32 s, bool is_first) { sums = dot4(is_first ? I32{} : sums, u, s); }
  FDMTP_INLINE I32 total() const { return sums; }
};

#ifdef FDMTP_ADDS_PAIRS
template <>
struct ByteSums<true> {
  I16 sums;
  FDMTP_INLINE void add(I32 u, I32 s, bool is_first) {
    if (is_first) return void(sums = pair_sums(u, s));
    asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(pair_sums(u, s)));  // as in dot2
  }
  FDMTP_INLINE I32 total() const { return pair_sums(sums, I16{} + 1); }
};
#endif

#ifdef FDMTP_HAS_BF16_DOT
constexpr bool kHasBf16Dot = true;
#else
constexpr bool kHasBf16Dot = false;
#endif

// For look_up(): the byte of each code.
template <uint8_t (*kByteOf)(int)>
FDMTP_INLINE I32 byte_table() {
  struct Table {
    uint8_t bytes[sizeof(I32)];
  };
  static constexpr Table kTable = [] {
    Table table = {};
    for (size_t i = 0; i < sizeof(I32); ++i) table.bytes[i] = kByteOf(i % 16);
    return table;
  }();
  return load<I32>(&kTable);
}

// Relative error under 3e-7. Gives exactly 0 below -80, which keeps denormals out of later sums.
FDMTP_INLINE F32 exp(F32 x) {
  const F32 clamped = min(max(x, splat(-80.0f)), splat(88.0f));
  const I32 exponent = round_to_int(clamped * 1.44269504f);
  F32 rest = fma(to_float(exponent), splat(-0.693359375f), clamped);
  rest = fma(to_float(exponent), splat(2.12194440e-4f), rest);
  F32 series = splat(1.0f / 720);
  constexpr float coefficients[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  FDMTP_UNROLL
  for (float coefficient : coefficients) series = fma(series, rest, splat(coefficient));
  return x >= -80.0f ? series * (F32)((exponent + 127) << 23) : F32{};
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<rows>), so that a tile's accumulators can live in registers.
template <int kMost, class Body>
FDMTP_INLINE void with_constant(int rows, Body body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_constant<kMost - 1>(rows, body);
  }
  body(Constant<kMost>{});
}

}  // namespace fdmtp::FDMTP_ISA
