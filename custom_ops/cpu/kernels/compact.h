// bf16 weights in 12 bits, with no loss. Decoding is bound by their size.
//
// Once a row is divided by a power of two, nearly all of its weights have one of 15 high bytes. So
// a weight is its low byte and a 4-bit code. The few others are stored as 0, and listed apart.
// Only the sign of a zero is dropped, which no sum depends on.
#pragma once

#include "simd.h"

namespace fdmtp::FDMTP_ISA {

// Inputs i to i + 3 of a panel take three vectors. In each, a lane has two bytes:
//   codes       i | i + 2 << 4    i + 1 | i + 3 << 4
//   low bytes   i                 i + 1
//   low bytes   i + 2             i + 3
constexpr int kCompactBytes = 3 * sizeof(I32);
constexpr int kLowestHighByte = 56;
// SmolLM2's matrices have one exception in 700 to 3,000 weights.
constexpr int kWeightsPerException = 256;

struct Exception {
  int32_t input;
  uint16_t value;
  uint16_t lane;
};

// A panel's exceptions in the matrix's list: those of vector i are [bounds[i], bounds[i + 1]).
struct ExceptionRange {
  int32_t bounds[3];
  int32_t padding[13];
};

// Codes from 1 to 7 are negative, and from 8 on positive.
constexpr uint8_t high_byte(int code) {
  return code ? (kLowestHighByte + code % 8) | (code < 8 ? 0x80 : 0) : 0;
}

// Gives 0 where the high byte has no code.
FDMTP_INLINE I32 code_of(I32 value) {
  const I32 size = (value >> 8 & 0x7f) - kLowestHighByte;
  return (U32)size < 8 ? size + (~value >> 12 & 8) : 0;
}

// The codes reach from 2^-15 to 2, and this puts a row's mean size between 0.1 and 0.2.
inline float compact_unit(const float* row, int inputs) {
  F32 sizes = {};
  for (int i = 0; i < inputs; i += kLanes) sizes += abs(load<F32>(row + i));
  const float top = max(10 * sum_lanes(sizes) / inputs, 1e-30f);
  const uint32_t exponent = load<uint32_t>(&top) & 0x7f800000;
  return load<float>(&exponent);
}

// Where a lane's two bytes are, so that interleaving takes them to that lane.
FDMTP_INLINE int compact_column(int lane) {
  return lane % kLanes / 4 * 16 + lane / kLanes * 8 + lane % 4 * 2;
}

// `row` holds bf16 values. `on_exception` may refuse one, which ends the packing.
template <class OnException>
bool pack_compact_lane(const float* row, int inputs, int lane, float unit, uint8_t* steps,
                       OnException on_exception) {
  uint8_t* column = steps + compact_column(lane);
  for (int first = 0; first < inputs; first += kLanes) {
    const F32 weights = load<F32>(row + first);
    const I32 values = (I32)((U32)(weights * (1 / unit)) >> 16), codes = code_of(values);
    const I32 lows = codes != 0 ? values & 0xff : 0;
    const I32 low_pairs = lows | swap_lanes(lows, 1) << 8;
    const I32 code_pairs = codes | swap_lanes(codes, 1) << 8;
    const I32 code_quads = code_pairs | swap_lanes(code_pairs, 2) << 4;
    uint32_t words[2][kLanes];
    store(words[0], code_quads), store(words[1], low_pairs);
    for (int i = 0; i < kLanes; i += 4, column += kCompactBytes) {
      store(column, uint16_t(words[0][i]));
      store(column + sizeof(I32), uint16_t(words[1][i]));
      store(column + 2 * sizeof(I32), uint16_t(words[1][i + 2]));
    }
    if (!any((codes == 0) & (weights != 0))) continue;
    for (int i = 0; i < kLanes; ++i) {
      if (codes[i] || weights[i] == 0) continue;
      const bool survives_scaling = from_bfloat16(values[i]) * unit == weights[i];
      if (!survives_scaling || !on_exception({first + i, uint16_t(values[i]), uint16_t(lane)}))
        return false;
    }
  }
  return true;
}

// An exception reads as 0.
inline float compact_weight(const uint8_t* steps, int lane, int input) {
  const uint8_t* column = steps + input / 4 * kCompactBytes + compact_column(lane) + input % 2;
  const int step = input / 2 % 2;
  return from_bfloat16(high_byte(*column >> 4 * step & 15) << 8 | column[(1 + step) * sizeof(I32)]);
}

}  // namespace fdmtp::FDMTP_ISA
