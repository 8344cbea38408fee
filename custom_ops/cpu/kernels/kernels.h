// What a set of vector kernels offers. The sources in this folder are compiled once per
// instruction set; they start no threads, allocate nothing and know no framework.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../../common/kv_codec.h"

namespace fdmtp {

// Matrices are padded to this many inputs, which every activation group size divides.
constexpr int kInputPadding = 64;
// K is stored transposed in chunks of this many keys, so block sizes are multiples of it.
constexpr int kKeyChunk = 16;
// V rows are padded to this many elements: two of the widest vectors.
constexpr int kValuePadding = 32;
// Softmax is reduced over tiles of this many logical positions. Changing it changes the bits.
constexpr int kKeyTile = 128;
// The same for a latent cache, whose tile must stay near the processor once it is widened.
constexpr int kLatentTile = 48;
// The floats before a tile's mixed values, which hold its peak and its total. They fill a line.
constexpr int kTileResultHeader = 16;
// No kernel holds more rows than this in registers.
constexpr int kMaxTileRows = 12;
// A recurrent state is stored and updated in strips of this many columns, which fit the L1 cache.
constexpr int kStateStrip = 32;
// One row of floats, and 16 bits for each lane of the widest panel.
constexpr int kPackingRows = 17;
// What MatrixShape::bits holds for weights that come quantised in blocks.
constexpr int kBlockBits = 0;

// In the order of BLOCK_TYPES in backend/blocks.py, which describes them.
enum BlockType {
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIq4Nl,
  kIq4Xs,
  kMxfp4,
  kMxfp4Pairs,
  kUint4,
  kUint8,
  kFloat8
};

// In the order of Activation in backend/memory.py.
enum Activation { kSilu, kGeluTanh, kSwigluOai, kSigmoid };

struct MatrixShape {
  int outputs;  // after gating: a gated matrix is built from twice as many rows
  int inputs;
  int bits;  // of a weight: 16, 12 (compact.h), 8, 4 or kBlockBits
  bool gated;
  Activation activation = kSilu;
  // Only for kBlockBits
  BlockType block_type = kQ4_0;
  int block_size = 0;
  int columns = 0;            // that are stored: whole blocks
  bool is_reordered = false;  // Each column names its input, or -1 for none.
};

// In the order of _FLOAT_TYPES in backends/cpu_weights.py.
enum FloatType { kSingle, kBrainFloat, kHalfFloat };

struct WeightSource {
  const uint8_t* const* rows;  // A gated matrix has all gate rows, then all up rows.
  FloatType type;              // unless the rows hold blocks
  const float* bias;           // may be null
  const int32_t* input_order = nullptr;
  bool must_be_finite = false;
};

// How one instruction set lays out a matrix and the rows that multiply it.
struct MatrixLayout {
  int panels;
  size_t panel_bytes;
  size_t prepared_row_bytes;
  int tile_rows;
  size_t bytes;
  size_t scratch_bytes;  // that multiply_panel needs
  int row_runs = 0;      // that packing must measure first
};

struct Product {
  MatrixShape shape;
  const uint8_t* weights;
  const uint8_t* prepared_rows;
  float* out;
  bool accumulate;
  const int32_t* out_rows;  // where each prepared row's result goes; null keeps their order
  int out_width = 0;        // if that is more than the matrix's outputs
};

// One layer's cache. kv_layout.h says where things are in it.
struct KvCache {
  uint8_t* data;
  KvType type;
  int kv_heads;
  int head_dim;
  int block_size;
  int key_bytes;
  int value_bytes;
  int value_stride;     // elements in a padded V row
  const float* scales;  // [steps, zero points][K, V][kv head][element]; null for fp16
  int latent_rank;      // 0 unless it is a latent cache, which has no separate V
};

struct Attention {
  const float* qkv;
  int heads;
  KvCache cache;
  const int32_t* key_ranges;
  const int32_t* positions;
  const int32_t* slots;
  const int32_t* parents;
  float* out;
  float score_scale;
  int row_width;       // of qkv
  const float* sinks;  // a score for each head, or null
};

// One KV head's queries in neighbouring rows that share a block table, and the keys that they meet.
struct QueryGroup {
  int first_row;
  int rows;
  const int32_t* block_table;
  int kv_head;
  int first_key;  // where a tile begins
  int end_key;
  // Null, unless the keys are shared out among threads. Then each tile's result is left here, as
  // [tile][query][kTileResultHeader + value_stride].
  float* tile_results;
};

// One token's step on one strip of a head's state.
struct DeltaStep {
  const float *query, *key, *value;
  int key_dim;
  int columns;  // that the head has from this strip on
  float decay, beta;
  float* out;
};

struct Kernels {
  MatrixLayout (*matrix_layout)(MatrixShape);
  // Writes a number for each input. `scratch` holds a padded row.
  void (*measure_run)(MatrixShape, WeightSource, int run, float* scratch, float* measures);
  // Comes before the panels are packed, and takes the measures of all runs.
  void (*begin_matrix)(MatrixShape, WeightSource, const float* measures, uint8_t* weights);
  // Fails on a block's scale that is not finite, or such a weight if it must be. Also fails if the
  // weights or the instruction set do not suit 12 bits. `scratch` holds kPackingRows padded rows.
  bool (*pack_panel)(MatrixShape, WeightSource, int panel, float* scratch, uint8_t* weights);
  void (*unpack_row)(MatrixShape, const uint8_t* weights, int row, float* out);
  // `padded_row` holds `inputs` values and has room for the padding.
  void (*prepare_row)(MatrixShape, const uint8_t* weights, float* padded_row, uint8_t* prepared);
  void (*multiply_panel)(const Product&, int panel, int first_row, int rows, uint8_t* scratch);

  void (*rms_norm)(const float* x, const float* gain, float epsilon, int size, float* out);
  void (*rope)(float* x, int heads, int head_dim, int rotated, const float* cos_sin);
  void (*gate_row)(Activation, const float* gates, const float* x, int size, float* out);
  void (*soft_cap)(float* x, int size, float cap);
  void (*layer_norm)(const float* x, const float* gain, const float* bias, float epsilon, int size,
                     float* out);
  void (*gelu)(float* x, int size, bool approximate);
  // SiLU of the weighted sum of the taps. A null tap is zeros.
  void (*convolve)(const float* const* taps, const float* weights, int num_taps, int channels,
                   float* out);
  // `after` may be `before`.
  void (*delta_step)(const DeltaStep&, const float* before, float* after);
  // `kv` holds every head's K, then every head's V. Returns how many values were clipped.
  int (*write_kv)(const KvCache&, int slot, const float* kv);
  void (*read_kv)(const KvCache&, int slot, float* kv);
  // `scratch` holds (queries + kMaxTileRows) * (2 * value_stride + 4) floats. The first keys of
  // the group that will probably be `next` are prefetched.
  void (*attend)(const Attention&, QueryGroup, QueryGroup next, float* scratch);
  // Finishes one query of a group from its tile_results.
  void (*merge_tiles)(const Attention&, QueryGroup, int query, float* scratch);

  int (*write_latent)(const KvCache&, int slot, const float* latent);
  void (*read_latent)(const KvCache&, int slot, float* latent);
  int latent_heads;  // that one call of attend_latent takes
  // `scratch` holds (2 * latent_heads + kLatentTile) * head_dim floats.
  void (*attend_latent)(const Attention&, int row, const int32_t* block_table, int first_head,
                        float* scratch);

  int (*argmax)(const float* values, int size);
  // Writes exp((value - peak) * scale) and returns the sum.
  float (*exponentials)(const float* values, int size, float peak, float scale, float* out);
  // Writes the indices of the values that reach `floor`, and returns their number.
  int (*select_at_least)(const float* values, int size, float floor, int32_t* indices);
  // Draws a column in proportion to its weight, among those that reach `floor`.
  int (*draw)(const float* weights, int size, float floor, uint64_t key);
  // Writes logit + temperature * noise, nearly as draw() has it, or -inf for a logit under `floor`.
  void (*add_noise)(const float* logits, const int32_t* token_ids, int size, float floor,
                    float temperature, uint64_t key, float* out);
};

namespace plain {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512_bw {
extern const Kernels kKernels;
}
namespace avx512_vnni {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon_dotprod {
extern const Kernels kKernels;
}
namespace neon_i8mm {
extern const Kernels kKernels;
}

}  // namespace fdmtp
