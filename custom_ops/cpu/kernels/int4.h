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

// Sets `level` to the level nearest to x, and returns its code.
FDMTP_INLINE I32 nearest_level(F32 x, F32& level) {
  I32 code = {};
  level = splat(float(kLevels[0]));
  FDMTP_UNROLL
  for (int i = 1; i < 16; ++i) {
    const I32 is_above = x > 0.5f * (kLevels[i - 1] + kLevels[i]);
    code -= is_above;
    level = is_above ? splat(float(kLevels[i])) : level;
  }
  return code;
}

// Tries a few scales, each refitted to the levels that it chose, and returns the best.
inline float quantize_int4(const float* group, int32_t* codes) {
  F32 highs = {}, lows = {}, level;
  for (int i = 0; i < kGroupSize; i += kLanes) {
    highs = max(highs, load<F32>(group + i));
    lows = max(lows, -load<F32>(group + i));
  }
  const float high = max(max_lane(highs), 1e-30f), low = max_lane(lows);
  const float inverse = kLevels[0] / (high > low ? high : -low);
  float best_fit = -1, best_stretch = 1, best_scale = 0;
  constexpr float kStretches[] = {1.11f, 1.03f, 0.96f, 0.9f};
  for (const float stretch : kStretches) {
    F32 products = {}, squares = {};
    for (int i = 0; i < kGroupSize; i += kLanes) {
      const F32 x = load<F32>(group + i) * inverse;
      nearest_level(x * stretch, level);
      products = fma(level, x, products);
      squares = fma(level, level, squares);
    }
    const float product = sum_lanes(products), scale = product / sum_lanes(squares);
    if (product * scale > best_fit)
      best_fit = product * scale, best_stretch = stretch, best_scale = scale;
  }
  for (int i = 0; i < kGroupSize; i += kLanes)
    store(codes + i, nearest_level(load<F32>(group + i) * inverse * best_stretch, level));
  return best_scale / inverse;
}

}  // namespace fdmtp::FDMTP_ISA
