// Rows times a packed matrix, with bias, gating and the residual addition fused in.
// Up to a tile of rows share one pass over a panel, so a few rows cost about what one costs.
#pragma once

#include "activation.h"
#include "block_product.h"
#include "tile.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kTilesWorthExpanding = 6;

inline void prepare_row(MatrixShape shape, const uint8_t* weights, float* row, uint8_t* prepared) {
  if (shape.bits == kBlockBits) return prepare_block_row(shape, weights, row, prepared);
  const int inputs = padded_inputs(shape);
  for (int i = shape.inputs; i < inputs; ++i) row[i] = 0.0f;
  if (shape.bits == 4) {
    const auto* factors = reinterpret_cast<const float*>(weights + end_of_panels(shape));
    for (int i = 0; i < inputs; ++i) row[i] *= factors[i];
  }
  if (shape.bits <= 8) {
    auto* group = reinterpret_cast<QuantizedGroup<kGroupSize>*>(prepared);
    for (int i = 0; i < inputs; i += kGroupSize, ++group) {
      rotate_group(row + i);
      group->offset = uint32_t(quantize_group(row + i, group)) * uint32_t(kDot4Zero - 128);
    }
    return;
  }
#ifdef FDMTP_HAS_BF16_DOT
  for (int i = 0; i < inputs; ++i) store(prepared + 2 * i, to_bfloat16(row[i]));
#else
  std::memcpy(prepared, row, inputs * sizeof(float));
#endif
}

template <int kRows>
void multiply_bfloat16(const Tile& start, F32 (*totals)[2]) {
  Tile tile = start;
  F32 sums[kRows][2] = {};
  const auto multiply_step = [&](const uint8_t* step, int i) FDMTP_LAMBDA {
#ifdef FDMTP_HAS_BF16_DOT
    const I32 left = load<I32>(step), right = load<I32>(step + kStepBytes / 2);
    FDMTP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 x = splat(load<int32_t>(tile.rows + r * tile.row_bytes + 2 * i));
      sums[r][0] = dot2(sums[r][0], left, x);
      sums[r][1] = dot2(sums[r][1], right, x);
    }
#else
    FDMTP_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      // Loading two bytes early puts the even weights in the lanes' high halves. Reading the step
      // twice this way, rather than holding it, leaves enough registers for six rows.
      const uint8_t* high_halves = odd ? step : step - 2;
      const F32 left = (F32)(load<U32>(high_halves) & 0xffff0000);
      const F32 right = (F32)(load<U32>(high_halves + kStepBytes / 2) & 0xffff0000);
      FDMTP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 x = splat(load<float>(tile.rows + r * tile.row_bytes + 4 * (i + odd)));
        sums[r][0] = fma(left, x, sums[r][0]);
        sums[r][1] = fma(right, x, sums[r][1]);
      }
    }
#endif
  };
  for (int first = 0; first < tile.inputs; first += kGroupSize) {
    for_each_step<kRows, 16>(tile, multiply_step);
    tile.rows += kGroupSize * (kHasBf16Dot ? 2 : 4);
  }
  FDMTP_UNROLL
  for (int r = 0; r < kRows; ++r) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}

#ifdef FDMTP_HAS_BF16_DOT
template <int kRows>
void multiply_compact(const Tile& tile, const Exception* exceptions, F32 (*totals)[2]) {
  auto [step, ahead] = tile.stripes[0];
  const int32_t* bounds = (reinterpret_cast<const ExceptionRange*>(step) - 1)->bounds;
  for (int at = bounds[0]; at < bounds[2]; at += 8) __builtin_prefetch(exceptions + at);
  __builtin_prefetch(exceptions + bounds[2]);
  const auto pair = [&](int r, int i) {
    return splat(load<int32_t>(tile.rows + r * tile.row_bytes + 2 * i));
  };
  F32 sums[kRows][2] = {};
  const I32 high_bytes = byte_table<high_byte>();
  for (int i = 0; i < tile.inputs; i += 4, step += kCompactBytes, ahead += tile.ahead_per_step) {
    prefetch_weights<kRows, kCompactBytes>(ahead);
    const I32 codes = load<I32>(step);
    FDMTP_UNROLL
    for (int second = 0; second < 2; ++second) {
      const I32 highs = look_up(high_bytes, codes >> 4 * second & 0x0f0f0f0f);
      const I32 lows = load<I32>(step + (1 + second) * sizeof(I32));
      const I32 left = join_first(lows, highs), right = join_last(lows, highs);
      FDMTP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const I32 x = pair(r, i + 2 * second);
        sums[r][0] = dot2(sums[r][0], left, x);
        sums[r][1] = dot2(sums[r][1], right, x);
      }
    }
  }
  // Each exception is one more step, in which all other weights are 0.
  FDMTP_UNROLL
  for (int side = 0; side < 2; ++side) {
    for (int at = bounds[side]; at < bounds[side + 1]; ++at) {
      const Exception each = exceptions[at];
      const int32_t value = uint32_t{each.value} << each.input % 2 * 16;
      const I32 weights = lane_numbers() == each.lane % kLanes ? splat(value) : 0;
      FDMTP_UNROLL
      for (int r = 0; r < kRows; ++r)
        sums[r][side] = dot2(sums[r][side], weights, pair(r, each.input & ~1));
    }
  }
  FDMTP_UNROLL
  for (int r = 0; r < kRows; ++r) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}
#endif

// With many tiles, 4-bit codes are looked up just once. No bit of the result changes.
inline void expand_int4_panel(Tile& tile, uint8_t* out) {
  const I32 levels = byte_table<stored_level>();
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    const uint8_t* from = tile.stripes[stripe].weights;
    tile.stripes[stripe].weights = out;
    for (int first = 0; first < tile.inputs; first += kGroupSize) {
      if (stripe == 0) {
        std::memcpy(out, from, kInt4ScaleBytes);
        from += kInt4ScaleBytes, out += kInt4ScaleBytes;
      }
      for (int i = 0; i < kGroupSize / kStripes; i += 4) {
        const I32 codes = load<I32>(from);
        store(out, look_up(levels, codes & 0x0f0f0f0f));
        store(out + kStepBytes / 2, look_up(levels, codes >> 4 & 0x0f0f0f0f));
        from += kStepBytes / 2, out += kStepBytes;
      }
    }
  }
}

template <int kRows, int kBits, bool kHasGroupScales = kBits == 4>
void multiply_integers(const Tile& start, F32 (*totals)[2]) {
  using Group = QuantizedGroup<kGroupSize>;
  Tile tile = start;  // Passed by value, it would wait for the last tile's results to be stored.
  FDMTP_UNROLL
  for (int r = 0; r < kRows; ++r) totals[r][0] = totals[r][1] = F32{};
  const I32 levels = byte_table<stored_level>();
  for (int g = 0; g < tile.inputs / kGroupSize; ++g) {
    Stripe& first = tile.stripes[0];
    [[maybe_unused]] const uint8_t* weight_scales = first.weights;
    if constexpr (kHasGroupScales) {
      prefetch_weights<kRows, kInt4ScaleBytes>(first.ahead);
      first.weights += kInt4ScaleBytes, first.ahead += tile.ahead_per_step;
    }
    const Group* groups[kRows];
    I32 sums[kRows][2];
    FDMTP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      groups[r] = reinterpret_cast<const Group*>(tile.rows + r * tile.row_bytes) + g;
      sums[r][0] = sums[r][1] = splat(groups[r]->offset);
    }
    for_each_step<kRows, kBits>(tile, [&](const uint8_t* step, int i) FDMTP_LAMBDA {
      I32 left = load<I32>(step), right;
      if constexpr (kBits == 4) {
        right = look_up(levels, left >> 4 & 0x0f0f0f0f);
        left = look_up(levels, left & 0x0f0f0f0f);
      } else {
        right = load<I32>(step + kStepBytes / 2);
      }
      FDMTP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const I32 x = splat(load<int32_t>(groups[r]->values + i));
        sums[r][0] = dot4(sums[r][0], left, x);
        sums[r][1] = dot4(sums[r][1], right, x);
      }
    });
    FDMTP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FDMTP_UNROLL
      for (int side = 0; side < 2; ++side) {
        F32 scale = splat(groups[r]->scale);
        if constexpr (kHasGroupScales) scale *= load_half(weight_scales + side * 2 * kLanes);
        totals[r][side] = fma(to_float(sums[r][side]), scale, totals[r][side]);
      }
    }
  }
}

FDMTP_INLINE void emit(F32 value, float* out, int count, bool accumulate) {
  store_some(out, accumulate ? value + load_some(out, count) : value, count);
}

inline void multiply_panel(const Product& product, int panel, int first_row, int rows,
                           uint8_t* scratch) {
  const MatrixShape shape = product.shape;
  const MatrixLayout layout = matrix_layout(shape);
  // One tile waits on memory and wants its own next lines. Several each fetch a share of the next
  // panel, so that memory is busy throughout.
  const int tiles = round_up(rows, layout.tile_rows) / layout.tile_rows;
  const bool has_blocks = shape.bits == kBlockBits;
  const int bits = has_blocks ? format_of(shape.block_type).bits : shape.bits;
  const int step_bytes = has_blocks   ? layout.panel_bytes * 4 / shape.columns
                         : bits == 16 ? kStepBytes
                                      : kStepBytes * bits / 8;
  Tile tile = {{},
               nullptr,
               layout.prepared_row_bytes,
               has_blocks ? shape.columns : padded_inputs(shape),
               round_up(step_bytes, tiles) / tiles};
  Share shares[kStripes];
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    const Share share = shares[stripe] = share_of(shape, layout, panel, stripe);
    const size_t distance = tiles > 1 ? share.bytes : prefetch_distance(bits, rows, has_blocks);
    tile.stripes[stripe] = {product.weights + share.steps_offset,
                            product.weights + share.offset + distance};
  }
  const bool is_slow_to_read = has_blocks ? bits == 5 || bits == 6 : bits == 4;
  const bool is_expanded = is_slow_to_read && tiles >= kTilesWorthExpanding;
  if (is_expanded && has_blocks) {
    expand_panel(shape, tile.stripes[0].weights, scratch);
    tile.stripes[0].weights = scratch;
  } else if (is_expanded) {
    expand_int4_panel(tile, scratch);
  }
  const auto* header = reinterpret_cast<const PanelHeader*>(product.weights + shares[0].offset);
  const int first_output = panel * panel_outputs(shape), outputs = shape.outputs - first_output;
  const auto out_of = [&](int row) {
    const size_t out_row = product.out_rows ? product.out_rows[row] : row;
    return product.out + out_row * max(shape.outputs, product.out_width) + first_output;
  };

  const int even_height = round_up(rows, tiles) / tiles;
  for (int row = first_row; row < first_row + rows; row += even_height) {
    const int height = min(even_height, first_row + rows - row);
    tile.rows = product.prepared_rows + row * tile.row_bytes;
    // Experts' results go to scattered rows, which are seldom in the cache.
    for (int r = 0; r < height; ++r) __builtin_prefetch(out_of(row + r) + kPanelLanes - 1, 1);
    F32 totals[kMaxTileRows][2];
    if (shape.bits == 4 && is_expanded) {
      with_constant<kInt8TileRows>(
          height, [&](auto n) { multiply_integers<n.value, 8, true>(tile, totals); });
    } else if (shape.bits == 4) {
      with_constant<kInt8TileRows>(height,
                                   [&](auto n) { multiply_integers<n.value, 4>(tile, totals); });
    } else if (has_blocks && shape.block_type == kFloat8) {
      with_constant<kFloatTileRows>(
          height, [&](auto n) { multiply_e4m3<n.value>(tile, shape.block_size, totals); });
    } else if (has_blocks) {
      with_constant<kInt8TileRows>(
          height, [&](auto n) { multiply_block_tile<n.value>(shape, tile, is_expanded, totals); });
    } else if (shape.bits == 8) {
      with_constant<kInt8TileRows>(height,
                                   [&](auto n) { multiply_integers<n.value, 8>(tile, totals); });
#ifdef FDMTP_HAS_BF16_DOT
    } else if (shape.bits == 12) {
      const auto* list =
          reinterpret_cast<const ExceptionList*>(product.weights + end_of_panels(shape));
      with_constant<kFloatTileRows>(
          height, [&](auto n) { multiply_compact<n.value>(tile, list->entries, totals); });
#endif
    } else {
      with_constant<kFloatTileRows>(height,
                                    [&](auto n) { multiply_bfloat16<n.value>(tile, totals); });
    }
    for (int stripe = 0; stripe < kStripes; ++stripe)
      tile.stripes[stripe].ahead += shares[stripe].bytes / tiles;
    for (int r = 0; r < height; ++r) {
      const F32 left = fma(totals[r][0], load<F32>(header->scales), load<F32>(header->biases));
      const F32 right =
          fma(totals[r][1], load<F32>(header->scales + kLanes), load<F32>(header->biases + kLanes));
      float* out = out_of(row + r);
      if (shape.gated) {
        emit(activate(shape.activation, left, right), out, outputs, product.accumulate);
      } else {
        emit(left, out, outputs, product.accumulate);
        if (outputs > kLanes) emit(right, out + kLanes, outputs - kLanes, product.accumulate);
      }
    }
  }
}

}  // namespace fdmtp::FDMTP_ISA
