// Writes weights in the format of panel.h, and reads them back.
#pragma once

#include "block_packing.h"
#include "panel.h"

namespace fdmtp::FDMTP_ISA {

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
inline void balance_inputs(MatrixShape shape, WeightSource source, float* scratch, float* factors) {
  constexpr int kRun = 64;
  const int inputs = shape.inputs, rows = shape.outputs << shape.gated, runs = max(1, rows / kRun);
  float *row = scratch, *sizes = scratch + inputs;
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

inline void begin_matrix(MatrixShape shape, WeightSource source, float* scratch, uint8_t* weights) {
  uint8_t* end = weights + end_of_panels(shape);
  if (shape.bits == 4) balance_inputs(shape, source, scratch, reinterpret_cast<float*>(end));
  if (shape.bits == 12) reinterpret_cast<ExceptionList*>(end)->size = 0;
  if (shape.is_reordered) std::memcpy(end, source.input_order, shape.columns * sizeof(int32_t));
}

// Fills the padded `row` with a lane's weights, and returns its bias.
inline float read_lane(MatrixShape shape, WeightSource source, int panel, int lane, float* row) {
  std::memset(row, 0, padded_inputs(shape) * sizeof(float));
  const int64_t source_row = row_of_lane(shape, panel, lane);
  if (source_row < 0) return 0.0f;
  read_row(shape, source, source_row, row);
  return source.bias ? source.bias[source_row] : 0.0f;
}

inline bool pack_compact_panel(MatrixShape shape, WeightSource source, int panel, float* row,
                               uint8_t* weights) {
  // Widening to fp32 leaves neither the registers nor the time for decoding.
  if (!kHasBf16Dot) return false;
  constexpr int kMostInPanel = 4096;
  Exception found[kMostInPanel];
  int count = 0, count_in_first_vector = 0;
  const auto note = [&](Exception each) {
    return count < kMostInPanel && (found[count++] = each, true);
  };
  const int inputs = padded_inputs(shape);
  uint8_t* packed = weights + panel * matrix_layout(shape).panel_bytes;
  auto* header = reinterpret_cast<PanelHeader*>(packed);
  for (int lane = 0; lane < kPanelLanes; ++lane) {
    if (lane == kLanes) count_in_first_vector = count;
    header->biases[lane] = read_lane(shape, source, panel, lane, row);
    for (int i = 0; i < inputs; ++i) row[i] = from_bfloat16(to_bfloat16(row[i]));
    const float unit = header->scales[lane] = compact_unit(row, inputs);
    if (!pack_compact_lane(row, inputs, lane, unit, packed + header_bytes(shape), note))
      return false;
  }
  auto* list = reinterpret_cast<ExceptionList*>(weights + end_of_panels(shape));
  const int first = __atomic_fetch_add(&list->size, count, __ATOMIC_RELAXED);
  if (size_t(first + count) > most_exceptions(shape)) return false;
  std::memcpy(list->entries + first, found, count * sizeof(Exception));
  store(header + 1, ExceptionRange{{first, first + count_in_first_vector, first + count}});
  return true;
}

inline bool pack_panel(MatrixShape shape, WeightSource source, int panel, float* row,
                       uint8_t* weights) {
  if (shape.bits == 12) return pack_compact_panel(shape, source, panel, row, weights);
  if (shape.bits == kBlockBits) return pack_block_panel(shape, source, panel, weights);
  uint8_t* packed = weights + panel * matrix_layout(shape).panel_bytes;
  auto* header = reinterpret_cast<PanelHeader*>(packed);
  const int inputs = padded_inputs(shape);
  for (int lane = 0; lane < kPanelLanes; ++lane) {
    header->biases[lane] = read_lane(shape, source, panel, lane, row);
    header->scales[lane] = 1.0f;
    if (shape.bits == 4) {
      const auto* factors = reinterpret_cast<const float*>(weights + end_of_panels(shape));
      for (int i = 0; i < inputs; ++i) row[i] /= factors[i];
    }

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
  return true;
}

// Reads one row back, unless it is of 4 bits, so that tied embeddings need no second copy.
inline void unpack_row(MatrixShape shape, const uint8_t* weights, int row, float* out) {
  if (shape.bits == kBlockBits) return unpack_block_row(shape, weights, row, out);
  const uint8_t* packed = weights + row / kPanelLanes * matrix_layout(shape).panel_bytes;
  const int lane = row % kPanelLanes;
  const uint8_t* column = packed + sizeof(PanelHeader) + 4 * lane;
  if (shape.bits == 16) {
    for (int i = 0; i < shape.inputs; ++i)
      out[i] = from_bfloat16(load<uint16_t>(column + i / 2 * kStepBytes + i % 2 * 2));
    return;
  }
  const float scale = reinterpret_cast<const PanelHeader*>(packed)->scales[lane];
  if (shape.bits == 12) {
    for (int i = 0; i < shape.inputs; ++i)
      out[i] = compact_weight(packed + header_bytes(shape), lane, i) * scale;
    const auto* list = reinterpret_cast<const ExceptionList*>(weights + end_of_panels(shape));
    const auto range = load<ExceptionRange>(packed + sizeof(PanelHeader));
    for (int at = range.bounds[0]; at < range.bounds[2]; ++at) {
      const Exception each = list->entries[at];
      if (each.lane == lane) out[each.input] = from_bfloat16(each.value) * scale;
    }
    return;
  }
  for (int first = 0; first < shape.inputs; first += kGroupSize) {
    float group[kGroupSize];
    for (int i = 0; i < kGroupSize; ++i)
      group[i] = (column[(first + i) / 4 * kStepBytes + i % 4] - 128) * scale;
    rotate_group(group);
    std::memcpy(out + first, group, min(kGroupSize, shape.inputs - first) * sizeof(float));
  }
}

}  // namespace fdmtp::FDMTP_ISA
