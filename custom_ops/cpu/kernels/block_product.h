// The inner loops for the weights of blocks.h. Those cannot be rotated without losing their codes,
// so a row is rounded to 8 bits in groups as short as theirs.
#pragma once

#include "tile.h"

namespace fdmtp::FDMTP_ISA {

template <int kSize>
void prepare_groups(MatrixShape shape, const int32_t* order, const float* row, uint8_t* prepared) {
  auto* group = reinterpret_cast<QuantizedGroup<kSize>*>(prepared);
  for (int first = 0; first < shape.columns; first += kSize, ++group) {
    float gathered[kSize];
    const bool is_in_place = !order && first + kSize <= shape.inputs;
    for (int i = 0; !is_in_place && i < kSize; ++i) {
      const int input = order ? order[first + i] : first + i;
      gathered[i] = input >= 0 && input < shape.inputs ? row[input] : 0.0f;
    }
    const float* x = is_in_place ? row + first : gathered;
    if (shape.block_type == kFloat8) {
      std::memcpy(prepared + first * sizeof(float), x, sizeof gathered);
    } else {
      const int32_t sum = quantize_group(x, group);
      group->negated_sum = -sum * group->scale;
    }
  }
}

inline void prepare_block_row(MatrixShape shape, const uint8_t* weights, const float* row,
                              uint8_t* prepared) {
  const int32_t* order = input_order(shape, weights);
  if (shape.block_type == kQ6_K) return prepare_groups<16>(shape, order, row, prepared);
  prepare_groups<kCodesInGroup>(shape, order, row, prepared);
}

// `kLevelBits` is the size of the levels that the codes stand for.
template <int kRows, int kBits, bool kHasTable, int kLevelBits>
void multiply_blocks(const Tile& tile, BlockFormat format, int block_size, F32 (*totals)[2]) {
  constexpr int kScales = scales_in_group(kLevelBits), kSteps = kStepsInGroup / kScales;
  using Group = QuantizedGroup<4 * kSteps>;
  FDMTP_UNROLL
  for (int r = 0; r < kRows; ++r) totals[r][0] = totals[r][1] = F32{};
  const I32 table = level_table(format.levels);
  const uint8_t *ahead = tile.stripes[0].ahead, *inputs = tile.rows;
  const auto multiply_group = [&](const uint8_t* header, int g, const uint8_t* codes) FDMTP_LAMBDA {
    FDMTP_UNROLL
    for (int part = 0; part < kScales; ++part, inputs += sizeof(Group)) {
      const auto row = [&](int r) {
        return reinterpret_cast<const Group*>(inputs + r * tile.row_bytes);
      };
      ByteSums < kLevelBits<8> sums[kRows][2];
      FDMTP_UNROLL
      for (int step = 0; step < kSteps; ++step, ahead += tile.ahead_per_step) {
        if (kBits * kStepBytes > 64 * 4 || step % 2 == 0)
          prefetch_weights<kRows, kStepBytes * kBits / 8>(ahead);
        const I32 left = read_levels<kBits, kHasTable>(codes, part * kSteps + step, 0, table);
        const I32 right = read_levels<kBits, kHasTable>(codes, part * kSteps + step, 1, table);
        FDMTP_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const I32 x = splat(load<int32_t>(row(r)->values + 4 * step));
          sums[r][0].add(left, x, step == 0);
          sums[r][1].add(right, x, step == 0);
        }
      }
      FDMTP_UNROLL
      for (int side = 0; side < 2; ++side) {
        auto [scale, minimum] = read_scales(format, header, g * kScales + part, side);
        if constexpr (kDot4Zero != 0) minimum = fma(scale, splat(-1.0f * kDot4Zero), minimum);
        FDMTP_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const F32 total = fma(minimum, splat(row(r)->negated_sum), totals[r][side]);
          totals[r][side] = fma(to_float(sums[r][side].total()) * row(r)->scale, scale, total);
        }
      }
    }
  };
  format.bits = kBits;
  for_each_group(format, block_size, tile.inputs, tile.stripes[0].weights, multiply_group);
}

template <int kRows>
void multiply_e4m3(const Tile& tile, int block_size, F32 (*totals)[2]) {
  FDMTP_UNROLL
  for (int r = 0; r < kRows; ++r) totals[r][0] = totals[r][1] = F32{};
  auto [at, ahead] = tile.stripes[0];
  for (int first = 0; first < tile.inputs; first += block_size) {
    const uint8_t* header = at;
    at += kStepBytes;
    F32 sums[kRows][2] = {};
    for (int i = first; i < first + block_size; ++i, at += kPanelLanes) {
      if (i % 4 == 0) prefetch_weights<kRows, kStepBytes>(ahead += tile.ahead_per_step);
      const F32 left = load_e4m3(at), right = load_e4m3(at + kLanes);
      FDMTP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 x = splat(load<float>(tile.rows + r * tile.row_bytes + 4 * i));
        sums[r][0] = fma(left, x, sums[r][0]);
        sums[r][1] = fma(right, x, sums[r][1]);
      }
    }
    FDMTP_UNROLL
    for (int side = 0; side < 2; ++side) {
      const F32 scale = load<F32>(header + side * sizeof(F32)) * kE4m3Shift;
      FDMTP_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r][side] = fma(sums[r][side], scale, totals[r][side]);
    }
  }
}

// Codes of five and six bits are slow to join. With many tiles, they become bytes and their scales
// floats just once. No bit of the result changes.
inline void expand_panel(MatrixShape shape, const uint8_t* blocks, uint8_t* out) {
  const BlockFormat format = format_of(shape.block_type);
  const auto expand = [&](const uint8_t* header, int g, const uint8_t* codes) FDMTP_LAMBDA {
    const int count = scales_in_group(format.bits);
    for (int part = 0; part < count; ++part, out += 2 * kStepBytes) {
      for (int side = 0; side < 2; ++side) {
        const auto [scale, minimum] = read_scales(format, header, g * count + part, side);
        store(out + side * sizeof(F32), scale);
        store(out + side * sizeof(F32) + kStepBytes, minimum);
      }
    }
    FDMTP_UNROLL
    for (int i = 0; i < 2 * kStepsInGroup; ++i, out += sizeof(I32)) {
      store(out, format.bits == 5 ? read_levels<5, false>(codes, i / 2, i % 2, I32{})
                                  : read_levels<6, false>(codes, i / 2, i % 2, I32{}));
    }
  };
  for_each_group(format, shape.block_size, shape.columns, blocks, expand);
}

template <int kRows>
void multiply_block_tile(MatrixShape shape, const Tile& tile, bool is_expanded, F32 (*totals)[2]) {
  const BlockFormat format = format_of(shape.block_type);
  if (is_expanded) {
    const BlockFormat bytes = {8, Header::kFloats, 8 * scales_in_group(format.bits), 0};
    const auto multiply = format.bits == 6 ? multiply_blocks<kRows, 8, false, 6>
                                           : multiply_blocks<kRows, 8, false, 5>;
    return multiply(tile, bytes, kCodesInGroup, totals);
  }
  with_codes(format, [&](auto bits, auto has_table) {
    constexpr int kLevelBits = has_table.value ? 8 : bits.value;
    multiply_blocks<kRows, bits.value, has_table.value, kLevelBits>(tile, format, shape.block_size,
                                                                    totals);
  });
}

}  // namespace fdmtp::FDMTP_ISA
