// The packed weight format.
//
// A panel is two vectors wide and each lane owns one output, so a lane adds over the inputs in one
// fixed order whatever the tile height or thread count. A step holds four bytes per lane: two bf16
// weights, or four int8 weights stored plus 128. A scale and a bias per lane come first.
// In a gated matrix the first vector holds gate rows and the second the matching up rows.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kPanelLanes = 2 * kLanes;
constexpr int kStepBytes = 4 * kPanelLanes;
constexpr int kGroupSize = 64;

struct PanelHeader {
  float scales[kPanelLanes];
  float biases[kPanelLanes];
};

// A run of activations with a scale of its own, so that an outlier only coarsens its neighbours.
struct QuantizedGroup {
  int8_t values[kGroupSize];
  float scale;
  int32_t offset;  // cancels the 128 added to each weight
};

// The Walsh-Hadamard transform. Applied to both sides of an int8 product, it only multiplies the
// result by kGroupSize, but spreads outliers over their groups, which halves the model's error.
FDMTP_INLINE void rotate_group(float* group) {
  constexpr int kVectors = kGroupSize / kLanes;
  F32 x[kVectors];
  std::memcpy(x, group, sizeof x);
  FDMTP_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const F32 signs = (lane_numbers() & distance) != 0 ? splat(-1.0f) : splat(1.0f);
    FDMTP_UNROLL
    for (int i = 0; i < kVectors; ++i) x[i] = fma(x[i], signs, swap_lanes(x[i], distance));
  }
  FDMTP_UNROLL
  for (int distance = 1; distance < kVectors; distance *= 2) {
    FDMTP_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (i & distance) continue;
      const F32 first = x[i], second = x[i + distance];
      x[i] = first + second;
      x[i + distance] = first - second;
    }
  }
  std::memcpy(group, x, sizeof x);
}

FDMTP_INLINE int padded_inputs(MatrixShape shape) { return round_up(shape.inputs, kInputPadding); }
FDMTP_INLINE int panel_outputs(MatrixShape shape) { return shape.gated ? kLanes : kPanelLanes; }

inline MatrixLayout matrix_layout(MatrixShape shape) {
  const int inputs = padded_inputs(shape);
  const int row_bytes = shape.int8 ? inputs / kGroupSize * sizeof(QuantizedGroup) : inputs * 4;
  return {round_up(shape.outputs, panel_outputs(shape)) / panel_outputs(shape),
          sizeof(PanelHeader) + size_t(inputs) * kPanelLanes * (shape.int8 ? 1 : 2),
          // An odd number of cache lines spreads a tile's rows over the cache's sets.
          size_t(round_up(row_bytes, 64) | 64), shape.int8 ? kInt8TileRows : kFloatTileRows};
}

inline void pack_panel(MatrixShape shape, WeightSource source, int panel, float* row,
                       uint8_t* weights) {
  uint8_t* packed = weights + panel * matrix_layout(shape).panel_bytes;
  auto* header = reinterpret_cast<PanelHeader*>(packed);
  const int inputs = padded_inputs(shape);
  for (int lane = 0; lane < kPanelLanes; ++lane) {
    const int output = panel * panel_outputs(shape) + lane % panel_outputs(shape);
    const size_t source_row = output + (shape.gated && lane >= kLanes ? shape.outputs : 0);
    const bool present = output < shape.outputs;
    std::memset(row, 0, inputs * sizeof(float));
    if (present && source.bfloat16) {
      const auto* values = static_cast<const uint16_t*>(source.values) + source_row * shape.inputs;
      for (int i = 0; i < shape.inputs; ++i) row[i] = from_bfloat16(values[i]);
    } else if (present) {
      std::memcpy(row, static_cast<const float*>(source.values) + source_row * shape.inputs,
                  shape.inputs * sizeof(float));
    }
    header->biases[lane] = present && source.bias ? source.bias[source_row] : 0.0f;
    header->scales[lane] = 1.0f;

    uint8_t* column = packed + sizeof(PanelHeader) + 4 * lane;
    if (!shape.int8) {
      for (int i = 0; i < inputs; i += 2, column += kStepBytes)
        store(column, to_bfloat16(row[i]) | uint32_t{to_bfloat16(row[i + 1])} << 16);
      continue;
    }
    for (int i = 0; i < inputs; i += kGroupSize) rotate_group(row + i);
    F32 peaks = {};
    for (int i = 0; i < inputs; i += kLanes) peaks = max(peaks, abs(load<F32>(row + i)));
    const float scale = max(max_lane(peaks), 1e-30f) / 127;
    header->scales[lane] = scale / kGroupSize;
    for (int i = 0; i < inputs; i += kLanes) {
      const U32 q = (U32)(round_to_int(load<F32>(row + i) / scale) + 128);
      for (int j = 0; j < kLanes; j += 4, column += kStepBytes)
        store(column, q[j] | q[j + 1] << 8 | q[j + 2] << 16 | q[j + 3] << 24);
    }
  }
}

// Reads one row back, so that tied embeddings need no second copy of the matrix.
inline void unpack_row(MatrixShape shape, const uint8_t* weights, int row, float* out) {
  const uint8_t* packed = weights + row / kPanelLanes * matrix_layout(shape).panel_bytes;
  const int lane = row % kPanelLanes;
  const uint8_t* column = packed + sizeof(PanelHeader) + 4 * lane;
  if (!shape.int8) {
    for (int i = 0; i < shape.inputs; ++i)
      out[i] = from_bfloat16(load<uint16_t>(column + i / 2 * kStepBytes + i % 2 * 2));
    return;
  }
  const float scale = reinterpret_cast<const PanelHeader*>(packed)->scales[lane];
  for (int first = 0; first < shape.inputs; first += kGroupSize) {
    float group[kGroupSize];
    for (int i = 0; i < kGroupSize; ++i)
      group[i] = (column[(first + i) / 4 * kStepBytes + i % 4] - 128) * scale;
    rotate_group(group);
    std::memcpy(out + first, group, min(kGroupSize, shape.inputs - first) * sizeof(float));
  }
}

}  // namespace fdmtp::FDMTP_ISA
