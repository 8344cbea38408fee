// Writes weights in the format of panel.h, and reads them back.
#pragma once

#include "block_packing.h"
#include "panel.h"

namespace fdmtp::FDMTP_ISA {

// Without the sign, the bits of every finite value are below those of infinity.
template <class Bits>
FDMTP_INLINE bool are_finite(const uint8_t* values, int count, Bits infinity) {
  Bits largest = 0;
  for (int i = 0; i < count; ++i)
    largest = max<Bits>(largest, load<Bits>(values + i * sizeof(Bits)) << 1);
  return largest < Bits(infinity << 1);
}

inline bool is_finite_row(MatrixShape shape, WeightSource source, size_t row) {
  const uint8_t* values = source.rows[row];
  if (source.type == kSingle) return are_finite<uint32_t>(values, shape.inputs, 0x7f800000);
  return are_finite<uint16_t>(values, shape.inputs, source.type == kBrainFloat ? 0x7f80 : 0x7c00);
}

inline void read_row(MatrixShape shape, WeightSource source, size_t row, float* __restrict out) {
  const uint8_t* values = source.rows[row];
  const int count = shape.inputs;
  if (source.type == kSingle) return void(std::memcpy(out, values, count * sizeof(float)));
  if (source.type == kBrainFloat) {
    for (int i = 0; i < count; ++i) out[i] = from_bfloat16(load<uint16_t>(values + 2 * i));
    return;
  }
  const int whole = count / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) store(out + i, load_half(values + 2 * i));
  uint16_t rest[kLanes] = {};
  std::memcpy(rest, values + 2 * whole, 2 * (count - whole));
  store_some(out + whole, load_half(rest), count - whole);
}

// Inputs with small weights tend to be large, and a rotation would give them their group's error.
// So the columns are evened out, by the root of their sizes. A size is a harmonic mean over runs of
// rows, since an input may be weak for only one of the projections that are stacked in a matrix.
inline void measure_run(MatrixShape shape, WeightSource source, int run, float* __restrict row,
                        float* __restrict sizes) {
  const int64_t rows = shape.outputs << shape.gated, runs = matrix_layout(shape).row_runs;
  const int inputs = shape.inputs;
  std::memset(sizes, 0, inputs * sizeof(float));
  for (int at = run * rows / runs; at < (run + 1) * rows / runs; ++at) {
    read_row(shape, source, at, row);
    for (int i = 0; i < inputs; ++i) sizes[i] += row[i] * row[i];
  }
  float mean = 1e-30f;
  for (int i = 0; i < inputs; ++i) mean += (sizes[i] = __builtin_sqrtf(sizes[i])) / inputs;
  for (int i = 0; i < inputs; ++i) sizes[i] = 1 / max(sizes[i] / mean, 1e-3f);
}

inline void balance_inputs(MatrixShape shape, const float* inverse_sizes, float* factors) {
  const int inputs = shape.inputs, runs = matrix_layout(shape).row_runs;
  for (int i = 0; i < padded_inputs(shape); ++i) factors[i] = i >= inputs;
  for (int run = 0; run < runs; ++run, inverse_sizes += inputs) {
    for (int i = 0; i < inputs; ++i) factors[i] += inverse_sizes[i];
  }
  for (int i = 0; i < inputs; ++i) factors[i] = __builtin_sqrtf(runs / factors[i]);
}

inline void begin_matrix(MatrixShape shape, WeightSource source, const float* measures,
                         uint8_t* weights) {
  uint8_t* end = weights + end_of_panels(shape);
  if (shape.bits == 4) balance_inputs(shape, measures, reinterpret_cast<float*>(end));
  if (shape.bits == 12) reinterpret_cast<ExceptionList*>(end)->size = 0;
  if (shape.is_reordered) std::memcpy(end, source.input_order, shape.columns * sizeof(int32_t));
}

// Fills the padded `row` with a lane's weights, and notes its bias. Fails as pack_panel() does.
inline bool read_lane(MatrixShape shape, WeightSource source, int panel, int lane, float* row,
                      PanelHeader* header) {
  const int64_t source_row = row_of_lane(shape, panel, lane);
  const int filled = source_row < 0 ? 0 : shape.inputs;
  std::memset(row + filled, 0, (padded_inputs(shape) - filled) * sizeof(float));
  header->biases[lane] = filled && source.bias ? source.bias[source_row] : 0.0f;
  if (!filled) return true;
  read_row(shape, source, source_row, row);
  return !source.must_be_finite || is_finite_row(shape, source, source_row);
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
    if (!read_lane(shape, source, panel, lane, row, header)) return false;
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

// Rotates the row, and returns the scale that takes its largest weight to 127.
inline float rotate_row(float* row, int inputs) {
  for (int i = 0; i < inputs; i += kGroupSize) rotate_group(row + i);
  F32 peaks[4] = {};
  for (int i = 0; i < inputs; i += 4 * kLanes) {
    FDMTP_UNROLL
    for (int v = 0; v < 4; ++v) peaks[v] = max(peaks[v], abs(load<F32>(row + i + v * kLanes)));
  }
  return max(max_lane(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]))), 1e-30f) / 127;
}

// Writes one stripe's steps, each of four bytes a lane. With 4 bits, two lanes share them.
template <int kBits>
FDMTP_INLINE void interleave(const uint8_t* lanes, size_t stride, int bytes, uint8_t* steps) {
  for (int i = 0; i < bytes; i += 4 * kStripes) {
    const auto word = [&](int lane) { return load<uint32_t>(lanes + lane * stride + i); };
    FDMTP_UNROLL
    for (int lane = 0; lane < (kBits == 4 ? kLanes : kPanelLanes); ++lane, steps += 4)
      store(steps, kBits == 4 ? word(lane) | word(lane + kLanes) << 4 : word(lane));
  }
}

// Each lane is encoded on its own, in vectors, and only then are the lanes interleaved.
inline bool pack_panel(MatrixShape shape, WeightSource source, int panel, float* row,
                       uint8_t* weights) {
  if (shape.bits == 12) return pack_compact_panel(shape, source, panel, row, weights);
  if (shape.bits == kBlockBits) return pack_block_panel(shape, source, panel, weights);
  const MatrixLayout layout = matrix_layout(shape);
  uint8_t* packed = weights + share_of(shape, layout, panel, 0).offset;
  auto* header = reinterpret_cast<PanelHeader*>(packed);
  const auto* factors = reinterpret_cast<const float*>(weights + end_of_panels(shape));
  const int inputs = padded_inputs(shape), lane_bytes = shape.bits == 16 ? 2 * inputs : inputs;
  const size_t stride = spread(lane_bytes);
  uint8_t* lanes = reinterpret_cast<uint8_t*>(row + inputs);
  constexpr int kInt4Share = kGroupSize * kPanelLanes / 2 / kStripes;
  for (int lane = 0; lane < kPanelLanes; ++lane) {
    if (!read_lane(shape, source, panel, lane, row, header)) return false;
    uint8_t* __restrict codes = lanes + lane * stride;
    if (shape.bits == 16) {
      header->scales[lane] = 1.0f;
      for (int i = 0; i < inputs; ++i) store(codes + 2 * i, to_bfloat16(row[i]));
      continue;
    }
    if (shape.bits == 4) {
      for (int i = 0; i < inputs; ++i) row[i] /= factors[i];
    }
    const float scale = rotate_row(row, inputs);
    header->scales[lane] = scale / kGroupSize;
    if (shape.bits == 8) {
      for (int i = 0; i < inputs; ++i) codes[i] = round_to_int(row[i] / scale) + 128;
      continue;
    }
    // A group's scale is stored as a multiple of its lane's.
    uint8_t* group_scale = packed + sizeof(PanelHeader) + 2 * lane;
    for (int i = 0; i < inputs; i += kGroupSize, group_scale += kInt4ScaleBytes + kInt4Share)
      store(group_scale, to_half(quantize_int4(row + i, codes + i) / scale));
  }
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    uint8_t* steps = weights + share_of(shape, layout, panel, stripe).steps_offset;
    if (shape.bits > 4) interleave<8>(lanes + 4 * stripe, stride, lane_bytes, steps);
    for (int i = 0; shape.bits == 4 && i < inputs; i += kGroupSize, steps += kInt4Share) {
      if (stripe == 0) steps += kInt4ScaleBytes;
      interleave<4>(lanes + i + 4 * stripe, stride, kGroupSize, steps);
    }
  }
  return true;
}

// Reads one row back, unless it is of 4 bits, so that tied embeddings need no second copy.
inline void unpack_row(MatrixShape shape, const uint8_t* weights, int row, float* out) {
  if (shape.bits == kBlockBits) return unpack_block_row(shape, weights, row, out);
  const MatrixLayout layout = matrix_layout(shape);
  const int panel = row / kPanelLanes, lane = row % kPanelLanes;
  const uint8_t *packed = weights + share_of(shape, layout, panel, 0).offset, *columns[kStripes];
  for (int stripe = 0; stripe < kStripes; ++stripe)
    columns[stripe] = weights + share_of(shape, layout, panel, stripe).steps_offset;
  const auto weight_at = [&](int input) {
    const int byte = input * (shape.bits / 8), step = byte / 4;
    return columns[step % kStripes] + step / kStripes * kStepBytes + 4 * lane + byte % 4;
  };
  if (shape.bits == 16) {
    for (int i = 0; i < shape.inputs; ++i) out[i] = from_bfloat16(load<uint16_t>(weight_at(i)));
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
    for (int i = 0; i < kGroupSize; ++i) group[i] = (*weight_at(first + i) - 128) * scale;
    rotate_group(group);
    std::memcpy(out + first, group, min(kGroupSize, shape.inputs - first) * sizeof(float));
  }
}

}  // namespace fdmtp::FDMTP_ISA
