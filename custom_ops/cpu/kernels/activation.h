// The functions that gate an MLP's or an attention's channels, and the cap on logits.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

FDMTP_INLINE F32 times_sigmoid(F32 factor, F32 x) { return factor / (1.0f + exp(-x)); }

FDMTP_INLINE F32 activate(Activation activation, F32 gate, F32 up) {
  switch (activation) {
    case kSilu:
      return times_sigmoid(gate, gate) * up;
    case kGeluTanh:  // (1 + tanh(x)) / 2 is sigmoid(2x).
      return times_sigmoid(gate, gate * (1.59576912f + 0.0713548163f * gate * gate)) * up;
    case kSwigluOai:
      gate = min(gate, splat(7.0f));
      return times_sigmoid(gate, 1.702f * gate) * (min(max(up, splat(-7.0f)), splat(7.0f)) + 1.0f);
    default:
      return times_sigmoid(up, gate);
  }
}

inline void gate_row(Activation activation, const float* gates, const float* x, int size,
                     float* out) {
  for (int i = 0; i < size; i += kLanes) {
    const int count = size - i;
    store_some(out + i, activate(activation, load_some(gates + i, count), load_some(x + i, count)),
               count);
  }
}

// With erfc as in Abramowitz and Stegun, 7.1.26.
FDMTP_INLINE F32 gelu_erf(F32 x) {
  const F32 size = max(x, -x) * 0.707106781f, t = 1.0f / (1.0f + 0.3275911f * size);
  const F32 series =
      0.254829592f +
      t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const F32 tail = 0.5f * t * series * exp(-size * size);
  return x * (x > 0.0f ? 1.0f - tail : tail);
}

inline void gelu(float* x, int size, bool approximate) {
  for (int i = 0; i < size; i += kLanes) {
    const F32 values = load_some(x + i, size - i);
    store_some(x + i, approximate ? activate(kGeluTanh, values, splat(1.0f)) : gelu_erf(values),
               size - i);
  }
}

inline void soft_cap(float* x, int size, float cap) {
  for (int i = 0; i < size; i += kLanes) {
    const F32 doubled = load_some(x + i, size - i) * (2 / cap);
    store_some(x + i, times_sigmoid(splat(2 * cap), doubled) - cap, size - i);
  }
}

}  // namespace fdmtp::FDMTP_ISA
