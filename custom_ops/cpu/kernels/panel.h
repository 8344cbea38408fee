// The packed weight format.
//
// A panel is two vectors wide and each lane owns one output, so a lane adds over the inputs in one
// fixed order whatever the tile height or thread count. A step holds four bytes per lane: two bf16
// weights, or four int8 weights stored plus 128. A scale and a bias per lane come first.
// compact.h holds two steps of bf16 weights in three vectors.
// With 4 bits, a step's first vector is in the low halves of its bytes and the second in the high.
// In a gated matrix the first vector holds gate rows and the second the matching up rows.
#pragma once

#include "compact.h"
#include "int4.h"
#include "kernels.h"
#include "mxfp4.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kPanelLanes = 2 * kLanes;
constexpr int kStepBytes = 4 * kPanelLanes;
// A 4-bit group is an fp16 scale per lane, and then steps of half the size. With MXFP4 the scales'
// place holds an exponent per lane for the first half of the group, and then one for the second.
constexpr int kInt4ScaleBytes = 2 * kPanelLanes;
constexpr int kInt4GroupBytes = kInt4ScaleBytes + kGroupSize * kPanelLanes / 2;

struct PanelHeader {
  float scales[kPanelLanes];
  float biases[kPanelLanes];
};

// A run of activations with a scale of its own, so that an outlier only coarsens its neighbours.
template <int kSize>
struct QuantizedGroup {
  int8_t values[kSize];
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

FDMTP_INLINE int code_bits(MatrixShape shape) { return shape.bits == kMxfp4Bits ? 4 : shape.bits; }

FDMTP_INLINE size_t header_bytes(MatrixShape shape) {
  return sizeof(PanelHeader) + (shape.bits == 12 ? sizeof(ExceptionRange) : 0);
}

FDMTP_INLINE size_t most_exceptions(MatrixShape shape) {
  const size_t weights = size_t(shape.outputs << shape.gated) * shape.inputs;
  return weights / kWeightsPerException / 8 * 8 + 7;
}

// After its panels, a 4-bit matrix has a factor for each input, by which its weights were divided.
// A 12-bit one has an ExceptionList.
struct ExceptionList {
  int64_t size;
  Exception entries[];
};

inline MatrixLayout matrix_layout(MatrixShape shape) {
  const int inputs = padded_inputs(shape);
  const size_t groups = inputs / kGroupSize;
  const bool is_float = shape.bits > 8;
  const int quantized_bytes =
      shape.bits == kMxfp4Bits ? inputs / kMxfp4GroupSize * sizeof(QuantizedGroup<kMxfp4GroupSize>)
                               : groups * sizeof(QuantizedGroup<kGroupSize>);
  const int row_bytes = is_float ? inputs * (kHasBf16Dot ? 2 : 4) : quantized_bytes;
  const int group_bytes =
      code_bits(shape) == 4 ? kInt4GroupBytes : kGroupSize * kPanelLanes * shape.bits / 8;
  const int panels = round_up(shape.outputs, panel_outputs(shape)) / panel_outputs(shape);
  const size_t panel_bytes = header_bytes(shape) + groups * group_bytes;
  size_t bytes = panels * panel_bytes;
  if (shape.bits == 4) bytes += inputs * sizeof(float);
  if (shape.bits == 12) bytes += sizeof(ExceptionList) + most_exceptions(shape) * sizeof(Exception);
  // An odd number of cache lines spreads a tile's rows over the cache's sets.
  return {panels, panel_bytes, size_t(round_up(row_bytes, 64) | 64),
          is_float ? kFloatTileRows : kInt8TileRows, bytes};
}

FDMTP_INLINE size_t end_of_panels(MatrixShape shape) {
  const MatrixLayout layout = matrix_layout(shape);
  return layout.panels * layout.panel_bytes;
}

}  // namespace fdmtp::FDMTP_ISA
