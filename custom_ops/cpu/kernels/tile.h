// What the inner loops of all products share: a few rows, which meet one panel together.
#pragma once

#include "panel.h"

namespace fdmtp::FDMTP_ISA {

// How far ahead a lone tile prefetches, as measured on Zen 4 and 5, or for AVX2 on Zen 3.
FDMTP_INLINE int prefetch_distance([[maybe_unused]] int bits, [[maybe_unused]] int rows,
                                   [[maybe_unused]] bool has_blocks) {
#ifdef FDMTP_512_BITS
  // With little arithmetic for each byte, Zen 4's own prefetcher is the faster. Zen 5's is not.
  const int light_rows = bits == 4 ? 0 : bits == 8 ? 3 : 2;
  return rows <= light_rows && __builtin_cpu_is("amdfam19h") ? 256 : 8192;
#else
  return has_blocks || kStripes == 1 ? 3072 : 512;
#endif
}

// Returns the sum of the rounded values.
template <int kSize>
int32_t quantize_group(const float* x, QuantizedGroup<kSize>* group) {
  F32 peaks = {};
  for (int i = 0; i < kSize; i += kLanes) {
    const F32 values = load<F32>(x + i);
    peaks = max(peaks, abs(values));
    if constexpr (kPairSumsSaturate) {
      // Two neighbours that round to a sum within 128 cannot overflow 16 bits against weights of
      // up to 255. This costs a third of a bit and saves a sign operation per product.
      peaks = max(peaks, abs(values + swap_lanes(values, 1)));
    }
  }
  const float peak = max(max_lane(peaks), 1e-30f), inverse = 127 / peak;
  int32_t rounded[kSize];
  I32 sums = {};
  for (int i = 0; i < kSize; i += kLanes) {
    const I32 values = round_to_int(load<F32>(x + i) * inverse);
    store(rounded + i, values);
    sums += values;
  }
  for (int i = 0; i < kSize; ++i) group->values[i] = rounded[i];
  group->scale = peak / 127;
  return int32_t(sum_lanes((U32)sums));
}

struct Stripe {
  const uint8_t* weights;
  const uint8_t* ahead;  // where to prefetch
};

struct Tile {
  Stripe stripes[kStripes];  // A format without stripes has only the first.
  const uint8_t* rows;
  size_t row_bytes;
  int inputs;
  int ahead_per_step;
};

// Several rows need the first-level cache for themselves, so their weights wait in the second.
template <int kRows, int kBytes>
FDMTP_INLINE void prefetch_weights(const uint8_t* first) {
  FDMTP_UNROLL
  for (int line = 0; line < kBytes; line += 64)
    __builtin_prefetch(first + line, 0, kRows > 1 ? 2 : 3);
}

// Calls body(step, its first input in the group) for the next group's steps, and moves past them.
template <int kRows, int kBits, class Body>
FDMTP_INLINE void for_each_step(Tile& tile, Body body) {
  constexpr int kInputs = kBits == 16 ? 2 : 4, kBytes = kInputs * kPanelLanes * kBits / 8;
  // Unrolled further, loads and prefetches bunch up, and memory stops overlapping arithmetic.
  constexpr int kUnrolled = kStripes > 1 ? kStripes : kBits == 16 ? 1 : 2;
#pragma GCC unroll 1
  for (int i = 0; i < kGroupSize; i += kUnrolled * kInputs) {
    FDMTP_UNROLL
    for (int k = 0; k < kUnrolled; ++k) {
      auto& [step, ahead] = tile.stripes[k % kStripes];
      prefetch_weights<kRows, kBytes>(ahead);
      body(step, i + k * kInputs);
      step += kBytes, ahead += tile.ahead_per_step;
    }
  }
}

}  // namespace fdmtp::FDMTP_ISA
