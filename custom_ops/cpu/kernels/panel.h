// The packed weight format.
//
// A panel is two vectors wide and each lane owns one output, so a lane adds over the inputs in one
// fixed order whatever the tile height or thread count. A step holds four bytes per lane: two bf16
// weights, or four int8 weights stored plus 128. A scale and a bias per lane come first.
// compact.h holds two steps of bf16 weights in three vectors.
// With 4 bits, a step's first vector is in the low halves of its bytes and the second in the high.
// In a gated matrix the first vector holds gate rows and the second the matching up rows.
//
// A matrix of 16, 8 or 4 bits is stored in stripes, to which each panel's steps are dealt in turn.
// The first stripe holds the headers and scales too. So a thread reads
// from several places at once, which lets the processor's prefetcher keep more lines in flight.
//   stripe 0:  panel 0's header and steps 0, 4, 8 ... | panel 1's header and steps 0, 4, 8 ...
//   stripe 1:  panel 0's steps 1, 5, 9 ...            | panel 1's steps 1, 5, 9 ...
#pragma once

#include "blocks.h"
#include "compact.h"
#include "int4.h"
#include "kernels.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

// A 4-bit group is an fp16 scale per lane, and then steps of half the size.
constexpr int kInt4ScaleBytes = 2 * kPanelLanes;
constexpr int kInt4GroupBytes = kInt4ScaleBytes + kGroupSize * kPanelLanes / 2;
#ifdef FDMTP_ISA_AVX2
constexpr int kStripes = 4;  // Zen 3 reads a fifth faster than with one.
#else
constexpr int kStripes = 1;  // More have not been timed on these processors.
#endif
static_assert(kGroupSize / 4 % kStripes == 0, "Each stripe gets an equal part of a group.");
// The sizes of a 4-bit matrix's columns are measured over runs of this many rows.
constexpr int kRowsInRun = 64;

struct PanelHeader {
  float scales[kPanelLanes];
  float biases[kPanelLanes];
};

// A run of activations with a scale of its own, so that an outlier only coarsens its neighbours.
template <int kSize>
struct QuantizedGroup {
  int8_t values[kSize];
  float scale;
  union {
    int32_t offset;     // cancels the 128 added to each weight
    float negated_sum;  // instead, for weights in blocks: what their minima multiply
  };
};

// The Walsh-Hadamard transform. Applied to both sides of an int8 product, it only multiplies the
// result by kGroupSize, but spreads outliers over their groups, which halves the model's error.
FDMTP_INLINE void rotate_group(float* group) {
  constexpr int kVectors = kGroupSize / kLanes;
  F32 x[kVectors];
  // memcpy would move halves of vectors, and a load must wait for two such stores.
  FDMTP_UNROLL
  for (int i = 0; i < kVectors; ++i) x[i] = load<F32>(group + i * kLanes);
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
  FDMTP_UNROLL
  for (int i = 0; i < kVectors; ++i) store(group + i * kLanes, x[i]);
}

FDMTP_INLINE int padded_inputs(MatrixShape shape) { return round_up(shape.inputs, kInputPadding); }
FDMTP_INLINE int panel_outputs(MatrixShape shape) { return shape.gated ? kLanes : kPanelLanes; }

// The source's row that a lane holds, or -1 for padding.
FDMTP_INLINE int64_t row_of_lane(MatrixShape shape, int panel, int lane) {
  const int output = panel * panel_outputs(shape) + lane % panel_outputs(shape);
  if (output >= shape.outputs) return -1;
  return output + (shape.gated && lane >= kLanes ? shape.outputs : 0);
}

FDMTP_INLINE size_t header_bytes(MatrixShape shape) {
  return sizeof(PanelHeader) + (shape.bits == 12 ? sizeof(ExceptionRange) : 0);
}

FDMTP_INLINE size_t most_exceptions(MatrixShape shape) {
  const size_t weights = size_t(shape.outputs << shape.gated) * shape.inputs;
  return weights / kWeightsPerException / 8 * 8 + 7;
}

// After its panels, a 4-bit matrix has a factor for each input, by which its weights were divided.
// A 12-bit one has an ExceptionList, and one in blocks may have an order of its inputs.
struct ExceptionList {
  int64_t size;
  Exception entries[];
};

// An odd number of cache lines spreads a tile's rows over the cache's sets.
FDMTP_INLINE size_t spread(int row_bytes) { return round_up(row_bytes, 64) | 64; }

FDMTP_INLINE MatrixLayout block_layout(MatrixShape shape, int panels) {
  const BlockFormat format = format_of(shape.block_type);
  const size_t groups = shape.columns / kCodesInGroup,
               scales = groups * scales_in_group(format.bits);
  const size_t headers = shape.columns / shape.block_size * format.header_bytes * kPanelLanes;
  const size_t panel_bytes = sizeof(PanelHeader) + headers + groups * group_bytes(format.bits);
  const size_t order_bytes = shape.is_reordered * shape.columns * sizeof(int32_t);
  const bool is_float = shape.block_type == kFloat8;
  return {panels,
          panel_bytes,
          spread(is_float ? 4 * shape.columns : shape.columns + 8 * scales),
          is_float ? kFloatTileRows : kInt8TileRows,
          panels * panel_bytes + order_bytes,
          groups * group_bytes(8) + scales * 2 * kStepBytes};
}

inline MatrixLayout matrix_layout(MatrixShape shape) {
  const int panels = round_up(shape.outputs, panel_outputs(shape)) / panel_outputs(shape);
  if (shape.bits == kBlockBits) return block_layout(shape, panels);
  const int inputs = padded_inputs(shape);
  const size_t groups = inputs / kGroupSize;
  const bool is_float = shape.bits > 8;
  const int row_bytes =
      is_float ? inputs * (kHasBf16Dot ? 2 : 4) : groups * sizeof(QuantizedGroup<kGroupSize>);
  const int group_bytes =
      shape.bits == 4 ? kInt4GroupBytes : kGroupSize * kPanelLanes * shape.bits / 8;
  const size_t panel_bytes = header_bytes(shape) + groups * group_bytes;
  size_t bytes = panels * panel_bytes;
  if (shape.bits == 4) bytes += inputs * sizeof(float);
  if (shape.bits == 12) bytes += sizeof(ExceptionList) + most_exceptions(shape) * sizeof(Exception);
  MatrixLayout layout = {
      panels, panel_bytes, spread(row_bytes), is_float ? kFloatTileRows : kInt8TileRows, bytes, 0};
  if (shape.bits == 4) {
    layout.scratch_bytes = groups * (kInt4ScaleBytes + kGroupSize * kPanelLanes);
    layout.row_runs = max(1, (shape.outputs << shape.gated) / kRowsInRun);
  }
  return layout;
}

// A panel's share of one stripe. Offsets count from the start of the matrix.
struct Share {
  size_t offset, bytes;
  size_t
      steps_offset;  // past any header. With 4 bits, the first stripe's groups start with scales.
};

// A format without stripes has all of each panel in the first.
FDMTP_INLINE Share share_of(MatrixShape shape, const MatrixLayout& layout, int panel, int stripe) {
  const bool is_striped = shape.bits != 12 && shape.bits != kBlockBits;
  const size_t all_steps = size_t(padded_inputs(shape)) * kPanelLanes * shape.bits / 8;
  const size_t later_bytes = is_striped ? all_steps / kStripes : 0;
  const size_t first_bytes = layout.panel_bytes - (kStripes - 1) * later_bytes;
  if (stripe == 0)
    return {panel * first_bytes, first_bytes, panel * first_bytes + header_bytes(shape)};
  const size_t start = layout.panels * (first_bytes + (stripe - 1) * later_bytes);
  return {start + panel * later_bytes, later_bytes, start + panel * later_bytes};
}

FDMTP_INLINE size_t end_of_panels(MatrixShape shape) {
  const MatrixLayout layout = matrix_layout(shape);
  return layout.panels * layout.panel_bytes;
}

FDMTP_INLINE const int32_t* input_order(MatrixShape shape, const uint8_t* weights) {
  if (!shape.is_reordered) return nullptr;
  return reinterpret_cast<const int32_t*>(weights + end_of_panels(shape));
}

}  // namespace fdmtp::FDMTP_ISA
