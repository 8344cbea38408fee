// 4-bit weights. A code names one of 16 int8 levels, so the int8 products apply after a look-up.
#pragma once

#include "simd.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kGroupSize = 64;

// Lloyd's algorithm gave these for groups of Gaussian values, which rotated weights nearly are.
// A scale has the sign that puts its group's largest value on the longer, negative side.
constexpr int kLevels[16] = {-127, -97, -76, -59, -45, -32, -20, -8,
                             3,    14,  26,  39,  52,  68,  86,  110};

constexpr uint8_t stored_level(int code) { return kLevels[code] + 128; }

constexpr uint8_t signed_level(int code) { return kLevels[code]; }
constexpr uint8_t next_signed_level(int code) { return kLevels[code < 15 ? code + 1 : code]; }

// Sets `level` to the level nearest to x, and returns its code. x must lie within 141 of 0, where a
// cubic that was fitted to the levels is close enough to leave two candidates.
FDMTP_INLINE I32 nearest_level(F32 x, F32& level) {
  const F32 slope = fma(fma(splat(-1.90656e-6f), x, splat(-2.67018e-6f)), x, splat(0.0869331f));
  const I32 code = round_to_int(fma(slope, x, splat(7.24113f))), in_top = (I32)((U32)code << 24);
  const F32 lower = to_float(look_up(byte_table<signed_level>(), in_top) >> 24);
  const F32 upper = to_float(look_up(byte_table<next_signed_level>(), in_top) >> 24);
  const I32 is_above = x + x > lower + upper;
  level = is_above ? upper : lower;
  return code - is_above;
}

// Tries a few scales, each refitted to the levels that it chose, and returns the best.
inline float quantize_int4(const float* group, uint8_t* __restrict codes) {
  F32 highs = {}, lows = {}, level;
  for (int i = 0; i < kGroupSize; i += kLanes) {
    highs = max(highs, load<F32>(group + i));
    lows = max(lows, -load<F32>(group + i));
  }
  const float high = max(max_lane(highs), 1e-30f), low = max_lane(lows);
  const float inverse = kLevels[0] / (high > low ? high : -low);
  constexpr int kTries = 4;
  static constexpr float kStretches[kTries] = {1.11f, 1.03f, 0.96f, 0.9f};
  F32 products[kTries] = {}, squares[kTries] = {};
  I32 found[kTries][kGroupSize / kLanes];
#pragma GCC unroll 1
  for (int i = 0; i < kGroupSize / kLanes; ++i) {
    const F32 x = load<F32>(group + i * kLanes) * inverse;
    FDMTP_UNROLL
    for (int t = 0; t < kTries; ++t) {
      found[t][i] = nearest_level(x * kStretches[t], level);
      products[t] = fma(level, x, products[t]);
      squares[t] = fma(level, level, squares[t]);
    }
  }
  float scales[kTries], best_fit = -1;
  int best = 0;
  FDMTP_UNROLL
  for (int t = 0; t < kTries; ++t) {
    const float product = sum_lanes(products[t]);
    const float fit = product * (scales[t] = product / sum_lanes(squares[t]));
    best += (fit > best_fit) * (t - best);  // A branch would often be mispredicted.
    best_fit = max(fit, best_fit);
  }
  const auto* wide = reinterpret_cast<const int32_t*>(found[best]);
  for (int i = 0; i < kGroupSize; ++i) codes[i] = wide[i];
  return scales[best] / inverse;
}

}  // namespace fdmtp::FDMTP_ISA
