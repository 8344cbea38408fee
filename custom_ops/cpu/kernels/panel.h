// The packed weight format.
//
// A panel is two vectors wide and each lane owns one output, so a lane adds over the inputs in one
// fixed order whatever the tile height or thread count. A step holds four bytes per lane: two bf16
// weights, or four int8 weights stored plus 128. A scale and a bias per lane come first.
// With 4 bits, a step's first vector is in the low halves of its bytes and the second in the high.
// In a gated matrix the first vector holds gate rows and the second the matching up rows.
#pragma once

#include "int4.h"
#include "kernels.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kPanelLanes = 2 * kLanes;
constexpr int kStepBytes = 4 * kPanelLanes;
// A 4-bit group is an fp16 scale per lane, and then steps of half the size.
constexpr int kInt4ScaleBytes = 2 * kPanelLanes;
constexpr int kInt4GroupBytes = kInt4ScaleBytes + kGroupSize * kPanelLanes / 2;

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
  const size_t groups = inputs / kGroupSize;
  const bool is_float = shape.bits == 16;
  const int row_bytes = is_float ? inputs * 4 : groups * sizeof(QuantizedGroup);
  const int group_bytes =
      shape.bits == 4 ? kInt4GroupBytes : kGroupSize * kPanelLanes * shape.bits / 8;
  const int panels = round_up(shape.outputs, panel_outputs(shape)) / panel_outputs(shape);
  const size_t panel_bytes = sizeof(PanelHeader) + groups * group_bytes;
  return {panels, panel_bytes,
          // An odd number of cache lines spreads a tile's rows over the cache's sets.
          size_t(round_up(row_bytes, 64) | 64), is_float ? kFloatTileRows : kInt8TileRows,
          panels * panel_bytes + (shape.bits == 4 ? inputs * sizeof(float) : 0)};
}

// A 4-bit matrix ends with a factor for each input, by which its weights were divided.
FDMTP_INLINE size_t input_factors_at(MatrixShape shape) {
  return matrix_layout(shape).bytes - padded_inputs(shape) * sizeof(float);
}

FDMTP_INLINE void read_row(MatrixShape shape, WeightSource source, size_t row, float* out) {
  if (source.bfloat16) {
    const auto* values = static_cast<const uint16_t*>(source.values) + row * shape.inputs;
    for (int i = 0; i < shape.inputs; ++i) out[i] = from_bfloat16(values[i]);
  } else {
    std::memcpy(out, static_cast<const float*>(source.values) + row * shape.inputs,
                shape.inputs * sizeof(float));
  }
}

// Inputs with small weights tend to be large, and a rotation would give them their group's error.
// So the columns are evened out, by the root of their sizes. A size is a harmonic mean over runs of
// rows, since an input may be weak for only one of the projections that are stacked in a matrix.
inline void balance_inputs(MatrixShape shape, WeightSource source, float* scratch,
                           uint8_t* weights) {
  if (shape.bits != 4) return;
  constexpr int kRun = 64;
  const int inputs = shape.inputs, rows = shape.outputs << shape.gated, runs = max(1, rows / kRun);
  float *row = scratch, *sizes = scratch + inputs;
  auto* factors = reinterpret_cast<float*>(weights + input_factors_at(shape));
  for (int i = 0; i < padded_inputs(shape); ++i) factors[i] = i >= inputs;
  for (int64_t run = 0; run < runs; ++run) {
    std::memset(sizes, 0, inputs * sizeof(float));
    for (int at = run * rows / runs; at < (run + 1) * rows / runs; ++at) {
      read_row(shape, source, at, row);
      for (int i = 0; i < inputs; ++i) sizes[i] += row[i] * row[i];
    }
    float mean = 1e-30f;
    for (int i = 0; i < inputs; ++i) mean += (sizes[i] = __builtin_sqrtf(sizes[i])) / inputs;
    for (int i = 0; i < inputs; ++i) factors[i] += 1 / max(sizes[i] / mean, 1e-3f);
  }
  for (int i = 0; i < inputs; ++i) factors[i] = __builtin_sqrtf(runs / factors[i]);
}

// The lanes of the first vector come first. Scales are stored as multiples of `unit`.
inline void pack_int4_lane(const float* row, int inputs, int lane, float unit, uint8_t* groups) {
  for (int first = 0; first < inputs; first += kGroupSize, groups += kInt4GroupBytes) {
    int32_t codes[kGroupSize];
    store(groups + 2 * lane, to_half(quantize_int4(row + first, codes) / unit));
    uint8_t* column = groups + kInt4ScaleBytes + 4 * (lane % kLanes);
    for (int i = 0; i < kGroupSize; i += 4, column += kStepBytes / 2) {
      const uint32_t four = codes[i] | codes[i + 1] << 8 | codes[i + 2] << 16 | codes[i + 3] << 24;
      store(column, lane < kLanes ? four : load<uint32_t>(column) | four << 4);
    }
  }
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
    if (present) read_row(shape, source, source_row, row);
    if (shape.bits == 4) {
      const auto* factors = reinterpret_cast<const float*>(weights + input_factors_at(shape));
      for (int i = 0; i < inputs; ++i) row[i] /= factors[i];
    }
    header->biases[lane] = present && source.bias ? source.bias[source_row] : 0.0f;
    header->scales[lane] = 1.0f;

    uint8_t* column = packed + sizeof(PanelHeader) + 4 * lane;
    if (shape.bits == 16) {
      for (int i = 0; i < inputs; i += 2, column += kStepBytes)
        store(column, to_bfloat16(row[i]) | uint32_t{to_bfloat16(row[i + 1])} << 16);
      continue;
    }
    for (int i = 0; i < inputs; i += kGroupSize) rotate_group(row + i);
    F32 peaks = {};
    for (int i = 0; i < inputs; i += kLanes) peaks = max(peaks, abs(load<F32>(row + i)));
    const float scale = max(max_lane(peaks), 1e-30f) / 127;
    header->scales[lane] = scale / kGroupSize;
    if (shape.bits == 4) {
      pack_int4_lane(row, inputs, lane, scale, packed + sizeof(PanelHeader));
      continue;
    }
    for (int i = 0; i < inputs; i += kLanes) {
      const U32 q = (U32)(round_to_int(load<F32>(row + i) / scale) + 128);
      for (int j = 0; j < kLanes; j += 4, column += kStepBytes)
        store(column, q[j] | q[j + 1] << 8 | q[j + 2] << 16 | q[j + 3] << 24);
    }
  }
}

// Reads one row of 8 or 16 bits back, so that tied embeddings need no second copy of the matrix.
inline void unpack_row(MatrixShape shape, const uint8_t* weights, int row, float* out) {
  const uint8_t* packed = weights + row / kPanelLanes * matrix_layout(shape).panel_bytes;
  const int lane = row % kPanelLanes;
  const uint8_t* column = packed + sizeof(PanelHeader) + 4 * lane;
  if (shape.bits == 16) {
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
