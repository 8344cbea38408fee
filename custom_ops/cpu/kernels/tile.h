// What the inner loops of all products share: a few rows, which meet one panel together.
#pragma once

#include "panel.h"

namespace fdmtp::FDMTP_ISA {

// How far ahead a lone tile prefetches, as measured on Zen 4 and 5, or for AVX2 on Zen 3.
FDMTP_INLINE int prefetch_distance([[maybe_unused]] int bits, [[maybe_unused]] int rows) {
#ifdef FDMTP_512_BITS
  // With little arithmetic for each byte, Zen 4's own prefetcher is the faster. Zen 5's is not.
  const int light_rows = bits == 4 ? 0 : bits == 8 ? 3 : 2;
  return rows <= light_rows && __builtin_cpu_is("amdfam19h") ? 256 : 8192;
#else
  return 3072;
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

struct Tile {
  const uint8_t* weights;
  const uint8_t* rows;
  size_t row_bytes;
  int inputs;
  const uint8_t* ahead;  // where to start prefetching
  int ahead_per_step;
};

// Several rows need the first-level cache for themselves, so their weights wait in the second.
template <int kRows, int kBytes>
FDMTP_INLINE void prefetch_weights(const uint8_t* first) {
  FDMTP_UNROLL
  for (int line = 0; line < kBytes; line += 64)
    __builtin_prefetch(first + line, 0, kRows > 1 ? 2 : 3);
}

}  // namespace fdmtp::FDMTP_ISA
