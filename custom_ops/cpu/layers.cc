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
// The rows that meet a panel together should stay in the L2 cache.
constexpr size_t kRowBlockBytes = 192 << 10;
constexpr int kMinRowBlock = 24;

thread_local Scratch chunk_scratch, call_scratch, index_scratch;

template <class Body>
void for_each_row(Cpu cpu, int rows, const Body& body) {
  cpu.pool.for_each(chunks_of(rows, kRowsPerChunk), [&](int chunk) {
    const size_t end = std::min(rows, (chunk + 1) * kRowsPerChunk);
    for (size_t row = chunk * kRowsPerChunk; row < end; ++row) body(row);
  });
}

void prepare_row(Cpu cpu, MatrixShape shape, const uint8_t* weights, const float* x, Norm norm,
                 uint8_t* prepared) {
  float* padded = chunk_scratch.get<float>(shape.inputs + kInputPadding);
  if (norm.gain) {
    cpu.kernels.rms_norm(x, norm.gain, norm.epsilon, shape.inputs, padded);
  } else {
    std::memcpy(padded, x, shape.inputs * sizeof(float));
  }
  cpu.kernels.prepare_row(shape, weights, padded, prepared);
}

int row_block(const MatrixLayout& layout, int rows) {
  const int fitting = std::max<int>(kMinRowBlock, kRowBlockBytes / layout.prepared_row_bytes);
  const int even_share = chunks_of(rows, chunks_of(rows, fitting));
  return chunks_of(even_share, layout.tile_rows) * layout.tile_rows;
}

}  // namespace

bool pack_matrix(Cpu cpu, MatrixShape shape, WeightSource source, uint8_t* weights) {
  const MatrixLayout layout = cpu.kernels.matrix_layout(shape);
  const size_t inputs = shape.inputs, padded = inputs + 2 * kInputPadding;
  float* measures = call_scratch.get<float>(layout.row_runs * inputs);
  cpu.pool.for_each(layout.row_runs, [&](int run) {
    cpu.kernels.measure_run(shape, source, run, chunk_scratch.get<float>(padded),
                            measures + run * inputs);
  });
  cpu.kernels.begin_matrix(shape, source, measures, weights);
  std::atomic<bool> fits{true};
  cpu.pool.for_each(layout.panels, [&](int panel) {
    float* rows = chunk_scratch.get<float>(kPackingRows * padded);
    if (fits && !cpu.kernels.pack_panel(shape, source, panel, rows, weights)) fits = false;
  });
  return fits;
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
  // Even two rows are shared out: no weight is read until the last is prepared.
  cpu.pool.for_each(rows, [&](size_t row) {
    prepare_row(cpu, product.shape, product.weights, x + row * inputs, norm,
                prepared + row * layout.prepared_row_bytes);
  });
  product.prepared_rows = prepared;

  const int block = row_block(layout, rows);
  cpu.pool.for_each(chunks_of(rows, block) * layout.panels, [&](int chunk) {
    const int first_row = chunk / layout.panels * block;
    cpu.kernels.multiply_panel(product, chunk % layout.panels, first_row,
                               std::min(block, rows - first_row),
                               chunk_scratch.get<uint8_t>(layout.scratch_bytes));
  });
}

void grouped_linear(Cpu cpu, int rows, const float* x, Choices choices, Product product) {
  struct Block {
    int32_t matrix, first, size;
  };
  const int pairs = rows * choices.per_row;
  int32_t* order = index_scratch.get<int32_t>(4 * pairs + choices.stack_size + 1);
  Block* blocks = reinterpret_cast<Block*>(order + pairs);
  int32_t* starts = order + 4 * pairs;
  std::fill_n(starts, choices.stack_size + 1, 0);
  for (int pair = 0; pair < pairs; ++pair) ++starts[choices.matrices[pair]];
  std::partial_sum(starts, starts + choices.stack_size + 1, starts);
  for (int pair = pairs - 1; pair >= 0; --pair) order[--starts[choices.matrices[pair]]] = pair;

  const MatrixLayout layout = cpu.kernels.matrix_layout(product.shape);
  uint8_t* prepared = call_scratch.get<uint8_t>(pairs * layout.prepared_row_bytes);
  for_each_row(cpu, pairs, [&](size_t place) {
    const size_t input = order[place] / (choices.shared_input ? choices.per_row : 1);
    const uint8_t* weights = product.weights + choices.matrices[order[place]] * layout.bytes;
    prepare_row(cpu, product.shape, weights, x + input * product.shape.inputs, {},
                prepared + place * layout.prepared_row_bytes);
  });
  product.prepared_rows = prepared;
  product.out_rows = order;

  int count = 0;
  for (int matrix = 0; matrix < choices.stack_size; ++matrix) {
    for (int first = starts[matrix], end = starts[matrix + 1]; first < end;) {
      blocks[count] = {matrix, first, std::min(row_block(layout, end - first), end - first)};
      first += blocks[count++].size;
    }
  }
  cpu.pool.for_each(count * layout.panels, [&](int chunk) {
    const Block block = blocks[chunk / layout.panels];
    Product own = product;
    own.weights += block.matrix * layout.bytes;
    cpu.kernels.multiply_panel(own, chunk % layout.panels, block.first, block.size,
                               chunk_scratch.get<uint8_t>(layout.scratch_bytes));
  });
}

void route(Cpu cpu, int rows, const float* logits, const Routing& routing, int32_t* chosen,
           float* weights) {
  for_each_row(cpu, rows, [&](size_t row) {
    route_row(routing, logits + row * routing.experts,
              chunk_scratch.get<float>(3 * routing.experts),
              index_scratch.get<int32_t>(routing.experts), chosen + row * routing.chosen,
              weights + row * routing.chosen);
  });
}

void add_weighted(Cpu cpu, int rows, int width, int per_row, const float* parts,
                  const float* weights, float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    for (size_t pair = row * per_row; pair < (row + 1) * per_row; ++pair) {
      const float weight = weights[pair];
      for (int i = 0; i < width; ++i) out[row * width + i] += parts[pair * width + i] * weight;
    }
  });
}

void norm_heads(Cpu cpu, int rows, int stride, int heads, int head_dim, float* x, Norm norm) {
  for_each_row(cpu, rows, [&](size_t row) {
    for (int first = 0; first < heads * head_dim; first += head_dim) {
      float* head = x + row * stride + first;
      cpu.kernels.rms_norm(head, norm.gain + first, norm.epsilon, head_dim, head);
    }
  });
}

void rotate(Cpu cpu, int rows, float* x, int heads, int head_dim, RopeTable rope) {
  for_each_row(cpu, rows, [&](size_t row) {
    cpu.kernels.rope(x + row * heads * head_dim, heads, head_dim, rope.width,
                     rope.cos_sin + size_t(rope.positions[row]) * rope.width);
  });
}

void rms_norm(Cpu cpu, int rows, int width, const float* x, Norm norm, float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    cpu.kernels.rms_norm(x + row * width, norm.gain, norm.epsilon, width, out + row * width);
  });
}

void gate(Cpu cpu, int rows, int width, Activation activation, const float* gates, const float* x,
          int stride, float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    cpu.kernels.gate_row(activation, gates + row * width, x + row * stride, width,
                         out + row * width);
  });
}

void scale_rows(Cpu cpu, int rows, int width, int stride, const float* factors, float* x) {
  for_each_row(cpu, rows, [&](size_t row) {
    const float factor = factors[row];
    for (int i = 0; i < width; ++i) x[row * stride + i] *= factor;
  });
}

void soft_cap(Cpu cpu, int rows, int width, float cap, float* x) {
  cpu.pool.for_each(rows, [&](size_t row) { cpu.kernels.soft_cap(x + row * width, width, cap); });
}

void layer_norm(Cpu cpu, int rows, int width, const float* x, Norm norm, const float* bias,
                float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    cpu.kernels.layer_norm(x + row * width, norm.gain, bias, norm.epsilon, width,
                           out + row * width);
  });
}

void gelu(Cpu cpu, int rows, int width, bool approximate, float* x) {
  for_each_row(cpu, rows,
               [&](size_t row) { cpu.kernels.gelu(x + row * width, width, approximate); });
}

void clamp(Cpu cpu, int rows, int width, const float* x, const float* bounds, float* out) {
  for_each_row(cpu, rows, [&](size_t row) {
    for (int i = 0; i < width; ++i)
      out[row * width + i] = std::min(std::max(x[row * width + i], bounds[i]), bounds[width + i]);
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

int64_t rope_and_cache(Cpu cpu, int rows, float* qkv, int heads, RopeTable rope, KvCache cache,
                       const int32_t* slots) {
  const size_t dim = cache.head_dim, width = heads * dim + slot_width(cache);
  const auto write = cache.latent_rank ? cpu.kernels.write_latent : cpu.kernels.write_kv;
  std::atomic<int64_t> clipped{0};
  for_each_row(cpu, rows, [&](size_t row) {
    float* x = qkv + row * width;
    cpu.kernels.rope(x, heads + cache.kv_heads, dim, rope.width,
                     rope.cos_sin + size_t(rope.positions[row]) * rope.width);
    if (const int count = write(cache, slots[row], x + heads * dim)) clipped += count;
  });
  return clipped;
}

void read_kv(Cpu cpu, int rows, KvCache cache, const int32_t* slots, float* out) {
  const auto read = cache.latent_rank ? cpu.kernels.read_latent : cpu.kernels.read_kv;
  for_each_row(cpu, rows,
               [&](size_t row) { read(cache, slots[row], out + row * slot_width(cache)); });
}

void move_kv(int moves, KvCache cache, const int32_t* sources, const int32_t* destinations) {
  for (int move = 0; move < moves; ++move) {
    if (cache.latent_rank) {
      std::memmove(latent_at(cache, destinations[move]), latent_at(cache, sources[move]),
                   cache.value_bytes);
      continue;
    }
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
