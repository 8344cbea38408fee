#include "layers.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "kv_layout.h"
#include "scratch.h"

namespace fdmtp {
namespace {

// Fewer rows than this are not worth a trip to another core.
constexpr int kRowsPerChunk = 4;
constexpr int kRowsPerQueryGroup = 16;
// The rows that meet a panel together should stay in the L2 cache.
constexpr size_t kRowBlockBytes = 192 << 10;
constexpr int kMinRowBlock = 24;

thread_local Scratch chunk_scratch, call_scratch;

int chunks_of(int count, int size) { return (count + size - 1) / size; }

template <class Body>
void for_each_row(Cpu cpu, int rows, const Body& body) {
  cpu.pool.for_each(chunks_of(rows, kRowsPerChunk), [&](int chunk) {
    const size_t end = std::min(rows, (chunk + 1) * kRowsPerChunk);
    for (size_t row = chunk * kRowsPerChunk; row < end; ++row) body(row);
  });
}

}  // namespace

void pack_matrix(Cpu cpu, MatrixShape shape, WeightSource source, uint8_t* weights) {
  cpu.pool.for_each(cpu.kernels.matrix_layout(shape).panels, [&](int panel) {
    float* row = chunk_scratch.get<float>(shape.inputs + kInputPadding);
    cpu.kernels.pack_panel(shape, source, panel, row, weights);
  });
}

void embed(Cpu cpu, int rows, MatrixShape shape, const uint8_t* weights, const int32_t* ids,
           float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    cpu.kernels.unpack_row(shape, weights, ids[row], out + row * shape.inputs);
  });
}

void linear(Cpu cpu, int rows, const float* x, Norm norm, Product product) {
  if (rows == 0) return;
  const int inputs = product.shape.inputs;
  const MatrixLayout layout = cpu.kernels.matrix_layout(product.shape);
  uint8_t* prepared = call_scratch.get<uint8_t>(rows * layout.prepared_row_bytes);
  for_each_row(cpu, rows, [&](size_t row) {
    float* padded = chunk_scratch.get<float>(inputs + kInputPadding);
    if (norm.gain) {
      cpu.kernels.rms_norm(x + row * inputs, norm.gain, norm.epsilon, inputs, padded);
    } else {
      std::memcpy(padded, x + row * inputs, inputs * sizeof(float));
    }
    cpu.kernels.prepare_row(product.shape, padded, prepared + row * layout.prepared_row_bytes);
  });
  product.prepared_rows = prepared;

  const int fitting = std::max<int>(kMinRowBlock, kRowBlockBytes / layout.prepared_row_bytes);
  const int even_share = chunks_of(rows, chunks_of(rows, fitting));
  const int block = chunks_of(even_share, layout.tile_rows) * layout.tile_rows;
  cpu.pool.for_each(chunks_of(rows, block) * layout.panels, [&](int chunk) {
    const int first_row = chunk / layout.panels * block;
    cpu.kernels.multiply_panel(product, chunk % layout.panels, first_row,
                               std::min(block, rows - first_row));
  });
}

void rms_norm(Cpu cpu, int rows, int width, const float* x, Norm norm, float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    cpu.kernels.rms_norm(x + row * width, norm.gain, norm.epsilon, width, out + row * width);
  });
}

void mtp_norm_concat(Cpu cpu, int rows, int width, const float* embeddings, Norm embedding_norm,
                     const float* hidden, const int32_t* hidden_rows, Norm hidden_norm,
                     float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    cpu.kernels.rms_norm(embeddings + row * width, embedding_norm.gain, embedding_norm.epsilon,
                         width, out + 2 * row * width);
    cpu.kernels.rms_norm(hidden + size_t(hidden_rows[row]) * width, hidden_norm.gain,
                         hidden_norm.epsilon, width, out + (2 * row + 1) * width);
  });
}

int64_t rope_and_cache(Cpu cpu, int rows, float* qkv, int heads, const float* rope_table,
                       KvCache cache, const int32_t* positions, const int32_t* slots) {
  const size_t dim = cache.head_dim, width = (heads + 2 * cache.kv_heads) * dim;
  std::atomic<int64_t> clipped{0};
  for_each_row(cpu, rows, [&](size_t row) {
    float* x = qkv + row * width;
    cpu.kernels.rope(x, heads + cache.kv_heads, dim, rope_table + positions[row] * dim);
    if (const int count = cpu.kernels.write_kv(cache, slots[row], x + heads * dim))
      clipped += count;
  });
  return clipped;
}

void read_kv(Cpu cpu, int rows, KvCache cache, const int32_t* slots, float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    cpu.kernels.read_kv(cache, slots[row], out + row * 2 * cache.kv_heads * cache.head_dim);
  });
}

void attention(Cpu cpu, int rows, const Attention& args, BlockTables tables) {
  QueryGroup* groups = call_scratch.get<QueryGroup>(rows);
  int count = 0;
  for (int row = 0; row < rows; ++row) {
    const int32_t* table = tables.blocks + size_t(tables.table_of_row[row]) * tables.width;
    QueryGroup* last = count ? &groups[count - 1] : nullptr;
    if (last && last->block_table == table && last->rows < kRowsPerQueryGroup &&
        args.key_ranges[2 * row] == args.key_ranges[2 * last->first_row]) {
      ++last->rows;
    } else {
      groups[count++] = {row, 1, table, 0};
    }
  }
  const int most_queries = kRowsPerQueryGroup * args.heads / args.cache.kv_heads;
  const size_t floats = (most_queries + kMaxTileRows) * (2 * args.cache.value_stride + 4);
  const int chunks = count * args.cache.kv_heads;
  const auto group_of = [&](int chunk) {
    QueryGroup group = groups[chunk % count];
    group.kv_head = chunk / count;
    return group;
  };
  cpu.pool.for_each(chunks, [&](int chunk) {
    cpu.kernels.attend(args, group_of(chunk), group_of(std::min(chunk + 1, chunks - 1)),
                       chunk_scratch.get<float>(floats));
  });
}

void move_kv(int moves, KvCache cache, const int32_t* sources, const int32_t* destinations) {
  for (int move = 0; move < moves; ++move) {
    for (int head = 0; head < cache.kv_heads; ++head) {
      for (const bool is_value : {false, true}) {
        const auto at = is_value ? value_at : key_at;
        const uint8_t* source = at(cache, sources[move], head);
        uint8_t* destination = at(cache, destinations[move], head);
        const int last = element_bytes(cache.type) - 1;
        for (int i = 0; i < cache.head_dim; ++i) {
          const int offset = element_offset(cache.type, is_value, i);
          destination[offset] = source[offset];
          destination[offset + last] = source[offset + last];
        }
      }
    }
  }
}

}  // namespace fdmtp
