// Kernels that work on one row at a time.
#pragma once

#include "simd.h"

namespace fdmtp::FDMTP_ISA {

inline void rms_norm(const float* x, const float* gain, float epsilon, int size, float* out) {
  F32 squares = {};
  for (int i = 0; i < size; i += kLanes) {
    const F32 values = load_some(x + i, size - i);
    squares = fma(values, values, squares);
  }
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / size + epsilon);
  for (int i = 0; i < size; ++i) out[i] = x[i] * scale * gain[i];
}

inline void layer_norm(const float* x, const float* gain, const float* bias, float epsilon,
                       int size, float* out) {
  F32 sums = {};
  for (int i = 0; i < size; i += kLanes) sums += load_some(x + i, size - i);
  const float mean = sum_lanes(sums) / size;
  for (int i = 0; i < size; ++i) out[i] = x[i] - mean;
  rms_norm(out, gain, epsilon, size, out);
  for (int i = 0; i < size; ++i) out[i] += bias[i];
}

// Rotates the start of each head in place. `cos_sin` holds the cosines, then the sines.
inline void rope(float* x, int heads, int head_dim, int rotated, const float* cos_sin) {
  const int half = rotated / 2;
  for (int head = 0; head < heads; ++head, x += head_dim) {
    for (int i = 0; i < half; i += kLanes) {
      const int count = half - i;
      const F32 cos = load_some(cos_sin + i, count), sin = load_some(cos_sin + half + i, count);
      const F32 first = load_some(x + i, count), second = load_some(x + half + i, count);
      store_some(x + i, first * cos - second * sin, count);
      store_some(x + half + i, second * cos + first * sin, count);
    }
  }
}

}  // namespace fdmtp::FDMTP_ISA
