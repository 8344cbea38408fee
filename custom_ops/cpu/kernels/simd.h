// The vector vocabulary of the kernels, and the only code that differs between instruction sets.
// The kernels avoid standard-library templates: the linker keeps one copy of each, which could be
// one compiled for instructions that the machine lacks.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(FDMTP_ISA_AVX512)
#define FDMTP_ISA avx512
#define FDMTP_HAS_BF16_DOT
#define FDMTP_HAS_VNNI
#elif defined(FDMTP_ISA_AVX512_VNNI)
#define FDMTP_ISA avx512_vnni
#define FDMTP_HAS_VNNI
#elif defined(FDMTP_ISA_AVX512_BW)
#define FDMTP_ISA avx512_bw
#endif

#if defined(FDMTP_ISA)
#include <immintrin.h>
#define FDMTP_512_BITS
#elif defined(FDMTP_ISA_AVX2)
#include <immintrin.h>
#define FDMTP_ISA avx2
#else
#define FDMTP_ISA plain
#endif

#define FDMTP_INLINE inline __attribute__((always_inline))
#define FDMTP_LAMBDA __attribute__((always_inline))
#define FDMTP_UNROLL _Pragma("GCC unroll 16")

namespace fdmtp::FDMTP_ISA {

#if defined(FDMTP_512_BITS)
constexpr int kLanes = 16, kFloatTileRows = 12, kInt8TileRows = 8;
#elif defined(FDMTP_ISA_AVX2)
constexpr int kLanes = 8, kFloatTileRows = 6, kInt8TileRows = 4;
#else
constexpr int kLanes = 4, kFloatTileRows = 4, kInt8TileRows = 2;
#endif

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef int16_t I16 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t U16 __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
FDMTP_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FDMTP_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

FDMTP_INLINE F32 splat(float value) { return value - F32{}; }
FDMTP_INLINE I32 splat(int32_t value) { return value - I32{}; }

template <class T>
FDMTP_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FDMTP_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

FDMTP_INLINE int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }
FDMTP_INLINE F32 abs(F32 x) { return (F32)((I32)x & 0x7fffffff); }
FDMTP_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

// Adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the low bits.
FDMTP_INLINE I32 round_to_int(F32 x) { return (I32)(x + 12582912.0f) - 0x4b400000; }

FDMTP_INLINE I32 lane_numbers() {
  constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(numbers);
}

// Loads up to `count` floats; the other lanes hold `fill`.
FDMTP_INLINE F32 load_some(const float* from, int count, float fill = 0.0f) {
  if (count >= kLanes) return load<F32>(from);
  F32 value = splat(fill);
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

FDMTP_INLINE void store_some(float* to, F32 value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

// Lane i gets lane i ^ distance.
template <class V>
FDMTP_INLINE V swap_lanes(V x, int distance) {
#if defined(__clang__)
  V swapped = x;
  FDMTP_UNROLL
  for (int i = 0; i < kLanes; ++i) swapped[i] = x[i ^ distance];
  return swapped;
#else
  return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}

template <class V, class Combine>
FDMTP_INLINE auto reduce(V x, Combine combine) {
  FDMTP_UNROLL
  for (int width = kLanes / 2; width > 0; width /= 2) x = combine(x, swap_lanes(x, width));
  return x[0];
}

template <class V>
FDMTP_INLINE auto sum_lanes(V x) {
  return reduce(x, [](V a, V b) { return a + b; });
}

FDMTP_INLINE float max_lane(F32 x) {
  return reduce(x, [](F32 a, F32 b) { return max(a, b); });
}

FDMTP_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = load<uint32_t>(&value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

FDMTP_INLINE float from_bfloat16(uint16_t value) {
  const uint32_t bits = uint32_t{value} << 16;
  return load<float>(&bits);
}

// Each set provides:
//   fma(a, b, c)       a * b + c
//   any(mask)          whether a lane is set
//   load_half(p)       kLanes fp16 values as floats
//   load_bytes(p)      kLanes signed bytes as integers
//   load_e4m3(p)       kLanes FP8 values as floats, divided by kE4m3Shift
//   to_half(x)         one finite float in fp16's range, rounded to nearest even
//   dot4(sum, u, s)    per lane, sum + the products of four unsigned and four signed bytes
//   narrow(a, b)       two vectors of values that fit int16, as one
//   dot2(sum, a, b)    per lane, sum + the products of two pairs of int16 values
//   look_up(t, codes)  each byte's code, from 0 to 15, replaced by that byte of its 16 in t
// kPairSumsSaturate says that dot4 adds neighbouring products in 16 bits.

// An e4m3 code is read as the fp16 with the same sign, exponent and mantissa bits.
constexpr float kE4m3Shift = 256;
constexpr uint16_t kE4m3InHalf = 0xbf80;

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
// Per lane, sum + the products of two pairs of bf16 values.
FDMTP_INLINE F32 dot2(F32 sum, I32 a, I32 b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
// Joins bytes into 16-bit values: the first eight of every 16, or the last eight.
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

#else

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
  for (int i = 0; i < 16; ++i) found[i] = ((U8)table)[((U8)codes)[i]];
  return (I32)found;
}

// Single products fit 16 bits, the widest multiplication that every vector unit has.
FDMTP_INLINE I32 dot4(I32 sum, I32 u, I32 s) {
  const I32 low = (I32)((I16)((U16)u & 0xff) * ((I16)((U16)s << 8) >> 8));
  const I32 high = (I32)((I16)((U16)u >> 8) * ((I16)s >> 8));
  return sum + (low >> 16) + ((I32)((U32)low << 16) >> 16) + (high >> 16) +
         ((I32)((U32)high << 16) >> 16);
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
