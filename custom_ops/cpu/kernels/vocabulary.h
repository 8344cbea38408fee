// The sampler's passes over a whole row of logits.
#pragma once

#include "simd.h"

namespace fdmtp::FDMTP_ISA {

// The first of the largest values. NaN never wins.
inline int argmax(const float* values, int size) {
  F32 peaks = splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes)
    peaks = max(load_some(values + i, size - i, -kInfinity), peaks);
  const float peak = max_lane(peaks);
  int i = 0;
  while (i + kLanes <= size && !any(load<F32>(values + i) == peak)) i += kLanes;
  while (i < size && values[i] != peak) ++i;
  return i < size ? i : 0;
}

inline float exponentials(const float* values, int size, float peak, float scale, float* out) {
  // Summing in stretches keeps a long tail of tiny terms from being rounded away.
  constexpr int kStretch = 512;
  double total = 0;
  for (int first = 0; first < size; first += kStretch) {
    F32 totals = {};
    for (int i = first; i < min(first + kStretch, size); i += kLanes) {
      const F32 weights = exp((load_some(values + i, size - i, -kInfinity) - peak) * scale);
      store_some(out + i, weights, size - i);
      totals += weights;
    }
    total += sum_lanes(totals);
  }
  return total;
}

inline int select_at_least(const float* values, int size, float floor, int32_t* indices) {
  int count = 0;
  for (int i = 0; i < size; i += kLanes) {
    if (!any(load_some(values + i, size - i) >= floor)) continue;
    for (int j = i; j < min(i + kLanes, size); ++j) {
      if (values[j] >= floor) indices[count++] = j;
    }
  }
  return count;
}

FDMTP_INLINE U32 scramble(U32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// 31 bits for each token.
FDMTP_INLINE I32 random_bits(U32 token_ids, uint64_t key) {
  return (I32)(scramble(scramble(token_ids ^ uint32_t(key)) + uint32_t(key >> 32)) >> 1);
}

// argmax(log weight + Gumbel noise) is argmax(weight / E) for E = -log(1 - u). As E >= u, nearly
// every token is ruled out without a logarithm.
inline int draw(const float* weights, int size, float floor, uint64_t key) {
  int winner = 0;
  float best = 0.0f;
  for (int i = 0; i < size; i += kLanes) {
    const F32 weight = load_some(weights + i, size - i);
    if (!any(weight >= floor)) continue;
    const I32 bits = random_bits((U32)(lane_numbers() + i), key);
    const I32 contenders =
        (weight >= floor) & (weight > to_float(bits) * (0.999f * 0x1p-31f * best));
    if (!any(contenders)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!contenders[lane]) continue;
      const float score = weight[lane] / -__builtin_log1p(-(bits[lane] + 0.5) * 0x1p-31);
      if (score > best) best = score, winner = i + lane;
    }
  }
  return winner;
}

// Relative error about 1e-6, for positive normal numbers.
FDMTP_INLINE F32 log(F32 x) {
  const I32 exponent = ((I32)x - 0x3f3504f3) >> 23;  // leaves a mantissa within a factor √2 of 1
  const F32 mantissa = (F32)((U32)x - ((U32)exponent << 23));
  const F32 z = (mantissa - 1.0f) / (mantissa + 1.0f), z2 = z * z;
  const F32 series = fma(fma(splat(0.4128747f), z2, splat(0.6665343f)), z2, splat(2.0f));
  return fma(to_float(exponent), splat(0.69314718f), series * z);
}

inline void add_noise(const float* logits, const int32_t* token_ids, int size, float floor,
                      float temperature, uint64_t key, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    const U32 ids = (U32)load_some(reinterpret_cast<const float*>(token_ids + i), size - i);
    const F32 u = (to_float(random_bits(ids, key)) + 0.5f) * 0x1p-31f;
    // The winners have the smallest u, which 1 - u would lose.
    const F32 e = u < 0.01f ? fma(u * u, splat(0.5f), u) : -log(max(1.0f - u, splat(1e-9f)));
    const F32 logit = load_some(logits + i, size - i);
    store_some(out + i, logit >= floor ? logit - temperature * log(e) : splat(-kInfinity),
               size - i);
  }
}

}  // namespace fdmtp::FDMTP_ISA
