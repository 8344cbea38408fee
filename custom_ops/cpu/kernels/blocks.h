// The panel format of weights that were quantised before they came, and keep their codes.
//
// A lane's weights lie in blocks, as in the file. A block is a header of scales, with the lanes
// side by side in each field, and then groups of 32 codes. A weight is scale * code - minimum.
// A group has eight steps of four codes a lane. With under 8 bits, steps k and k + 4 share a word's
// bytes for their low four bits, and the higher bits of all steps follow in one or two words.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace fdmtp::FDMTP_ISA {

constexpr int kPanelLanes = 2 * kLanes;
constexpr int kStepBytes = 4 * kPanelLanes;
constexpr int kCodesInGroup = 32, kStepsInGroup = kCodesInGroup / 4;

enum class Header {
  kHalf,           // an fp16 scale
  kHalves,         // an fp16 scale, and an fp16 to add
  kExponent,       // a power of two, biased as a float's is
  kSignedBytes,    // an fp16 factor, and a signed scale for each group or half of one
  kBytePairs,      // two fp16 factors, and a scale and a minimum for each group
  kScaleWithZero,  // a float, whose lowest byte is the zero point instead
  kFloats,         // a scale and a minimum for each group or half of one
};

enum class Levels { kEven, kIq4, kMxfp4 };

struct BlockFormat {
  int bits;
  Header header;
  int header_bytes;  // for each lane
  int zero;          // the level that means 0
  Levels levels = Levels::kEven;
};

FDMTP_INLINE BlockFormat format_of(BlockType type) {
  // In the order of BlockType.
  static constexpr BlockFormat kFormats[] = {
      {4, Header::kHalf, 2, 8},
      {4, Header::kHalves, 4, 0},
      {5, Header::kHalf, 2, 16},
      {5, Header::kHalves, 4, 0},
      {8, Header::kHalf, 2, 128},
      {4, Header::kBytePairs, 20, 0},
      {5, Header::kBytePairs, 20, 0},
      {6, Header::kSignedBytes, 18, 32},
      {4, Header::kHalf, 2, 128, Levels::kIq4},
      {4, Header::kSignedBytes, 10, 128, Levels::kIq4},
      {4, Header::kExponent, 1, 12, Levels::kMxfp4},
      {4, Header::kExponent, 1, 12, Levels::kMxfp4},
      {4, Header::kScaleWithZero, 4, 0},
      {8, Header::kScaleWithZero, 4, 0},
      {8, Header::kScaleWithZero, 4, 0},
  };
  return kFormats[type];
}

// Only Q6_K has a scale for each half of a group.
constexpr int scales_in_group(int bits) { return bits == 6 ? 2 : 1; }
constexpr int group_bytes(int bits) { return kCodesInGroup * kPanelLanes * bits / 8; }

constexpr uint8_t iq4_level(int code) {
  constexpr int kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
  return 128 + kValues[code];
}

// A code is an E2M1 number, so twice its value is an integer.
constexpr uint8_t mxfp4_level(int code) {
  constexpr int kDoubled[8] = {0, 1, 2, 3, 4, 6, 8, 12};
  return 12 + (code < 8 ? kDoubled[code] : -kDoubled[code - 8]);
}

FDMTP_INLINE I32 level_table(Levels levels) {
  return levels == Levels::kIq4 ? byte_table<iq4_level>() : byte_table<mxfp4_level>();
}

struct GroupScales {
  F32 scale, minimum;
};

// `index` counts the block's scales, and `side` is the panel's first or second vector.
FDMTP_INLINE GroupScales read_scales(BlockFormat format, const uint8_t* header, int index,
                                     int side) {
  const auto field = [&](int offset, int size) {
    return header + offset * kPanelLanes + side * size * kLanes;
  };
  F32 scale;
  switch (format.header) {
    case Header::kHalf:
      scale = load_half(field(0, 2));
      break;
    case Header::kHalves:
      return {load_half(field(0, 2)), -load_half(field(2, 2))};
    case Header::kExponent:
      scale = (F32)(load_bytes(field(0, 1)) << 23 & 0x7f800000) * 0.5f;
      break;
    case Header::kSignedBytes:
      scale = load_half(field(0, 2)) * to_float(load_bytes(field(2 + index, 1)));
      break;
    case Header::kBytePairs:
      return {load_half(field(0, 2)) * to_float(load_bytes(field(4 + 2 * index, 1))),
              load_half(field(2, 2)) * to_float(load_bytes(field(5 + 2 * index, 1)))};
    case Header::kScaleWithZero: {
      const I32 word = load<I32>(field(0, 4));
      scale = (F32)(word & ~0xff);
      return {scale, scale * to_float(word & 0xff)};
    }
    default:
      return {load<F32>(field(8 * index, 4)), load<F32>(field(8 * index + 4, 4))};
  }
  return {scale, scale * float(format.zero)};
}

template <int kBits, bool kHasTable>
FDMTP_INLINE I32 read_levels(const uint8_t* group, int step, int side, I32 table) {
  const auto word = [&](int index) {
    return load<I32>(group + index * kStepBytes + side * sizeof(I32));
  };
  if constexpr (kBits == 8) return word(step);
  const auto shifted = [](I32 x, int left) { return left < 0 ? x >> -left : x << left; };
  const I32 low = shifted(word(step % 4), -(step / 4) * 4) & 0x0f0f0f0f;
  if constexpr (kBits == 5) return low | (shifted(word(4), 4 - step) & 0x10101010);
  if constexpr (kBits == 6)
    return low | (shifted(word(4 + step / 4), 4 - step % 4 * 2) & 0x30303030);
  return kHasTable ? look_up(table, low) : low;
}

// The reverse, for one lane's 32 codes.
template <int kBits>
FDMTP_INLINE void write_codes(const uint8_t* codes, int lane, uint8_t* group) {
  uint32_t words[kBits] = {};
  FDMTP_UNROLL
  for (int step = 0; step < kStepsInGroup; ++step) {
    const uint32_t four = load<uint32_t>(codes + 4 * step);
    if constexpr (kBits == 8) words[step] = four;
    if constexpr (kBits < 8) words[step % 4] |= (four & 0x0f0f0f0f) << step / 4 * 4;
    if constexpr (kBits == 5) words[4] |= (four >> 4 & 0x01010101) << step;
    if constexpr (kBits == 6) words[4 + step / 4] |= (four >> 4 & 0x03030303) << step % 4 * 2;
  }
  FDMTP_UNROLL
  for (int i = 0; i < kBits; ++i) store(group + i * kStepBytes + 4 * lane, words[i]);
}

// Calls body(Constant<bits>, Constant<whether there is a table of levels>).
template <class Body>
FDMTP_INLINE void with_codes(BlockFormat format, Body body) {
  if (format.levels != Levels::kEven) return body(Constant<4>{}, Constant<1>{});
  if (format.bits == 4) return body(Constant<4>{}, Constant<0>{});
  if (format.bits == 5) return body(Constant<5>{}, Constant<0>{});
  if (format.bits == 6) return body(Constant<6>{}, Constant<0>{});
  body(Constant<8>{}, Constant<0>{});
}

// Calls body(header, the group's number in its block, the group) for each group of a panel.
template <class Body>
FDMTP_INLINE void for_each_group(BlockFormat format, int block_size, int columns, const uint8_t* at,
                                 Body body) {
  for (int first = 0; first < columns; first += block_size) {
    const uint8_t* header = at;
    at += format.header_bytes * kPanelLanes;
    for (int g = 0; g < block_size / kCodesInGroup; ++g, at += group_bytes(format.bits))
      body(header, g, at);
  }
}

}  // namespace fdmtp::FDMTP_ISA
