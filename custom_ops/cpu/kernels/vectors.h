// The vector types of the instruction set that is being compiled, and what needs no intrinsics.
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
#define FDMTP_512_BITS
#elif defined(FDMTP_ISA_AVX2)
#define FDMTP_ISA avx2
#elif defined(FDMTP_ISA_NEON_I8MM)
#define FDMTP_ISA neon_i8mm
#define FDMTP_NEON
#define FDMTP_HAS_BF16_DOT
#elif defined(FDMTP_ISA_NEON_DOTPROD)
#define FDMTP_ISA neon_dotprod
#define FDMTP_NEON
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
#elif defined(FDMTP_NEON)
constexpr int kLanes = 4, kFloatTileRows = 8, kInt8TileRows = 8;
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
FDMTP_INLINE int32_t round_to_int(float x) {
  x += 12582912.0f;
  return load<int32_t>(&x) - 0x4b400000;
}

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

// An e4m3 code is read as the fp16 with the same sign, exponent and mantissa bits.
constexpr float kE4m3Shift = 256;
constexpr uint16_t kE4m3InHalf = 0xbf80;

}  // namespace fdmtp::FDMTP_ISA
