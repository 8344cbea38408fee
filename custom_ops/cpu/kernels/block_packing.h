// Moves the codes and scales of a file's blocks into the format of blocks.h, and reads them back.
#pragma once

#include "panel.h"

namespace fdmtp::FDMTP_ISA {

// In the order of BlockType. The last three have a word, and then codes for any block size.
FDMTP_INLINE int source_bytes(MatrixShape shape) {
  constexpr int kBytes[] = {18, 20, 22, 24, 34, 144, 176, 210, 18, 136, 17, 17};
  if (shape.block_type < kUint4) return kBytes[shape.block_type];
  return 4 + shape.block_size * format_of(shape.block_type).bits / 8;
}

// One of the groups of a block, as the file has it.
template <BlockType kType>
FDMTP_INLINE void decode_codes(const uint8_t* __restrict block, int g, uint8_t* __restrict codes) {
  const auto halves = [&](const uint8_t* bytes) {
    for (int i = 0; i < 32; i += 4)
      store(codes + i, load<uint32_t>(bytes + i % 16) >> i / 16 * 4 & 0x0f0f0f0f);
  };
  const auto pairs = [&](const uint8_t* bytes) {
    for (int i = 0; i < 16; i += 2) {
      const uint32_t two = bytes[i] | bytes[i + 1] << 16;
      store(codes + 2 * i, (two | two << 4) & 0x0f0f0f0f);
    }
  };
  // Adds some bits of each of 32 bytes to the codes.
  const auto add = [&](const uint8_t* bytes, int from, uint64_t mask, int to) {
    for (int i = 0; i < 32; i += 8) {
      const uint64_t bits = load<uint64_t>(bytes + i) >> from & mask * 0x0101010101010101;
      store(codes + i, to ? load<uint64_t>(codes + i) | bits << to : bits);
    }
  };
  if constexpr (kType == kQ4_0 || kType == kIq4Nl) halves(block + 2);
  if constexpr (kType == kQ4_1) halves(block + 4);
  if constexpr (kType == kQ5_0 || kType == kQ5_1) {
    const uint8_t* high = block + (kType == kQ5_0 ? 2 : 4);
    halves(high + 4);
    for (int i = 0; i < 32; i += 4) {  // The product spreads four bits over four bytes.
      const uint32_t four = (load<uint32_t>(high) >> i & 15) * 0x00204081 & 0x01010101;
      store(codes + i, load<uint32_t>(codes + i) | four << 4);
    }
  }
  if constexpr (kType == kQ8_0) {
    for (int i = 0; i < 32; ++i) codes[i] = block[2 + i] ^ 128;
  }
  if constexpr (kType == kQ4_K) add(block + 16 + g / 2 * 32, g % 2 * 4, 15, 0);
  if constexpr (kType == kQ5_K)
    add(block + 48 + g / 2 * 32, g % 2 * 4, 15, 0), add(block + 16, g, 1, 4);
  if constexpr (kType == kQ6_K) {
    add(block + g / 4 * 64 + g % 2 * 32, g % 4 / 2 * 4, 15, 0);
    add(block + 128 + g / 4 * 32, g % 4 * 2, 3, 4);
  }
  if constexpr (kType == kIq4Xs) halves(block + 8 + 16 * g);
  if constexpr (kType == kMxfp4) halves(block + 1);
  if constexpr (kType == kMxfp4Pairs) pairs(block + 1);
  if constexpr (kType == kUint4) pairs(block + 4 + 16 * g);
  if constexpr (kType == kUint8 || kType == kFloat8) std::memcpy(codes, block + 4 + 32 * g, 32);
}

// Says whether the scales are finite.
template <BlockType kType>
FDMTP_INLINE bool write_header(const uint8_t* block, int lane, uint8_t* header) {
  const auto put = [&](int offset, auto value) {
    store(header + offset * kPanelLanes + lane * sizeof value, value);
  };
  const auto half = [&](int offset, int from) {
    put(offset, load<uint16_t>(block + from));
    return (block[from + 1] & 0x7c) != 0x7c;
  };
  if constexpr (kType == kQ4_1 || kType == kQ5_1) return half(0, 0) && half(2, 2);
  if constexpr (kType == kQ4_K || kType == kQ5_K) {
    const uint8_t* s = block + 4;  // Sixteen numbers of six bits.
    for (int g = 0; g < 4; ++g) {
      put(4 + 2 * g, uint8_t(s[g] & 63));
      put(5 + 2 * g, uint8_t(s[g + 4] & 63));
      put(12 + 2 * g, uint8_t((s[g + 8] & 15) | s[g] >> 6 << 4));
      put(13 + 2 * g, uint8_t(s[g + 8] >> 4 | s[g + 4] >> 6 << 4));
    }
    return half(0, 0) && half(2, 2);
  }
  if constexpr (kType == kQ6_K) {
    for (int i = 0; i < 16; ++i) put(2 + i, block[192 + i]);
    return half(0, 208);
  }
  if constexpr (kType == kIq4Xs) {
    for (int g = 0; g < 8; ++g) {
      const int high = load<uint16_t>(block + 2) >> 2 * g & 3;
      put(2 + g, int8_t((load<uint32_t>(block + 4) >> 4 * g & 15) + 16 * high - 32));
    }
  }
  if constexpr (kType == kMxfp4 || kType == kMxfp4Pairs) return put(0, block[0]), block[0] != 255;
  if constexpr (kType >= kUint4) return put(0, load<uint32_t>(block)), true;
  return half(0, 0);
}

template <BlockType kType, int kBits>
bool pack_blocks(MatrixShape shape, WeightSource source, int panel, uint8_t* packed) {
  const uint8_t* rows[kPanelLanes];
  auto* factors = reinterpret_cast<PanelHeader*>(packed);
  for (int lane = 0; lane < kPanelLanes; ++lane) {
    const int64_t row = max<int64_t>(0, row_of_lane(shape, panel, lane));  // Padding repeats one.
    rows[lane] = source.rows[row];
    factors->scales[lane] = 1.0f;
    factors->biases[lane] = source.bias ? source.bias[row] : 0.0f;
  }
  bool is_finite = true;
  const int block_bytes = source_bytes(shape);
  uint8_t* at = packed + sizeof(PanelHeader);
  for (int block = 0; block < shape.columns / shape.block_size; ++block) {
    for (int lane = 0; lane < kPanelLanes; ++lane)
      is_finite &= write_header<kType>(rows[lane] + block * block_bytes, lane, at);
    at += format_of(kType).header_bytes * kPanelLanes;
    for (int g = 0; g < shape.block_size / kCodesInGroup; ++g, at += group_bytes(kBits)) {
      for (int lane = 0; lane < kPanelLanes; ++lane) {
        uint8_t codes[kCodesInGroup];
        decode_codes<kType>(rows[lane] + block * block_bytes, g, codes);
        if constexpr (kType == kFloat8) {  // They are widened to floats, one input at a time.
          for (int i = 0; i < kCodesInGroup; ++i) at[i * kPanelLanes + lane] = codes[i];
        } else {
          write_codes<kBits>(codes, lane, at);
        }
      }
    }
  }
  return is_finite;
}

inline bool pack_block_panel(MatrixShape shape, WeightSource source, int panel, uint8_t* weights) {
  // In the order of BlockType.
  static constexpr bool (*kPackers[])(MatrixShape, WeightSource, int, uint8_t*) = {
      pack_blocks<kQ4_0, 4>,  pack_blocks<kQ4_1, 4>,  pack_blocks<kQ5_0, 5>,
      pack_blocks<kQ5_1, 5>,  pack_blocks<kQ8_0, 8>,  pack_blocks<kQ4_K, 4>,
      pack_blocks<kQ5_K, 5>,  pack_blocks<kQ6_K, 6>,  pack_blocks<kIq4Nl, 4>,
      pack_blocks<kIq4Xs, 4>, pack_blocks<kMxfp4, 4>, pack_blocks<kMxfp4Pairs, 4>,
      pack_blocks<kUint4, 4>, pack_blocks<kUint8, 8>, pack_blocks<kFloat8, 8>};
  uint8_t* packed = weights + panel * matrix_layout(shape).panel_bytes;
  return kPackers[shape.block_type](shape, source, panel, packed);
}

inline void unpack_block_row(MatrixShape shape, const uint8_t* weights, int row, float* out) {
  const uint8_t* packed = weights + row / kPanelLanes * matrix_layout(shape).panel_bytes;
  const BlockFormat format = format_of(shape.block_type);
  const int side = row % kPanelLanes / kLanes, lane = row % kLanes;
  const int32_t* order = input_order(shape, weights);
  int column = 0;
  const auto unpack_group = [&](const uint8_t* header, int g, const uint8_t* group) {
    for (int step = 0; step < kStepsInGroup; ++step) {
      const int per_group = scales_in_group(format.bits);
      const auto [scale, minimum] =
          read_scales(format, header, g * per_group + step * per_group / kStepsInGroup, side);
      uint32_t four = 0;
      with_codes(format, [&](auto bits, auto has_table) {
        four = read_levels<bits.value, has_table.value>(group, step, side,
                                                        level_table(format.levels))[lane];
      });
      for (int i = 0; i < 4; ++i, ++column, four >>= 8) {
        const uint8_t* floats = group + (4 * step + i) * kPanelLanes + side * kLanes;
        const float level =
            shape.block_type == kFloat8 ? load_e4m3(floats)[lane] * kE4m3Shift : four & 255;
        const int input = order ? order[column] : column;
        if (input >= 0 && input < shape.inputs) out[input] = scale[lane] * level - minimum[lane];
      }
    }
  };
  for_each_group(format, shape.block_size, shape.columns, packed + sizeof(PanelHeader),
                 unpack_group);
}

}  // namespace fdmtp::FDMTP_ISA
