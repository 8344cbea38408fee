// Gated DeltaNet's convolution and recurrence.
//
// A lane owns a channel, or a column of a head's state. Prompt tokens, decoded tokens and drafts
// all take the same step, one token at a time, so chunks and trees cannot change a bit.
#pragma once

#include "activation.h"

namespace fdmtp::FDMTP_ISA {

inline void convolve(const float* const* taps, const float* weights, int num_taps, int channels,
                     float* out) {
  for (int i = 0; i < channels; i += kLanes) {
    const int count = channels - i;
    F32 sum = {};
    for (int tap = 0; tap < num_taps; ++tap) {
      if (taps[tap])
        sum = fma(load_some(taps[tap] + i, count), load_some(weights + tap * channels + i, count),
                  sum);
    }
    store_some(out + i, times_sigmoid(sum, sum), count);
  }
}

inline void delta_step(const DeltaStep& step, const float* before, float* after) {
  constexpr int kVectors = kStateStrip / kLanes;
  F32 recalled[kVectors] = {}, deltas[kVectors], outputs[kVectors] = {};
  for (int i = 0; i < step.key_dim; ++i) {
    const F32 key = splat(step.key[i]);
    FDMTP_UNROLL
    for (int v = 0; v < kVectors; ++v)
      recalled[v] = fma(load<F32>(before + i * kStateStrip + v * kLanes), key, recalled[v]);
  }
  FDMTP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const F32 value = load_some(step.value + v * kLanes, step.columns - v * kLanes);
    deltas[v] = (value - recalled[v] * step.decay) * step.beta;
  }
  for (int i = 0; i < step.key_dim; ++i) {
    const F32 key = splat(step.key[i]), query = splat(step.query[i]);
    FDMTP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = i * kStateStrip + v * kLanes;
      const F32 state = fma(deltas[v], key, load<F32>(before + at) * step.decay);
      store(after + at, state);
      outputs[v] = fma(state, query, outputs[v]);
    }
  }
  FDMTP_UNROLL
  for (int v = 0; v < kVectors; ++v)
    store_some(step.out + v * kLanes, outputs[v], step.columns - v * kLanes);
}

}  // namespace fdmtp::FDMTP_ISA
