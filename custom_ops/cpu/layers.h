// A transformer's operations over plain pointers: they cut the work up and hand it to the kernels.
#pragma once

#include "kernels/kernels.h"
#include "routing.h"
#include "thread_pool.h"

namespace fdmtp {

struct Cpu {
  const Kernels& kernels;
  ThreadPool& pool;
};

struct Norm {
  const float* gain;  // null for no norm
  float epsilon;
};

struct BlockTables {
  const int32_t* blocks;
  int width;
  const int32_t* table_of_row;
};

// Each row meets `per_row` of a stack's matrices.
struct Choices {
  const int32_t* matrices;
  int per_row;
  int stack_size;
  bool shared_input;  // Otherwise a row holds an input for each choice.
};

struct RopeTable {
  const float* cos_sin;
  int width;
  const int32_t* positions;
};

// Fails on a damaged source. With 12 bits it may fail anyway, and 16 must then be used.
bool pack_matrix(Cpu, MatrixShape, WeightSource, uint8_t* weights);
void embed(Cpu, int rows, MatrixShape, const uint8_t* weights, const int32_t* ids, float* out);
void linear(Cpu, int rows, const float* x, Norm, Product);
void grouped_linear(Cpu, int rows, const float* x, Choices, Product);
void route(Cpu, int rows, const float* logits, const Routing&, int32_t* chosen, float* weights);
void add_weighted(Cpu, int rows, int width, int per_row, const float* parts, const float* weights,
                  float* out);
// In place, on `heads` runs at the start of rows that are `stride` apart. Each has its own gains.
void norm_heads(Cpu, int rows, int stride, int heads, int head_dim, float* x, Norm);
void rotate(Cpu, int rows, float* x, int heads, int head_dim, RopeTable);
void rms_norm(Cpu, int rows, int width, const float* x, Norm, float* out);
// The rows of x are `stride` apart, and x may be `out`.
void gate(Cpu, int rows, int width, Activation, const float* gates, const float* x, int stride,
          float* out);
// In place, on the first `width` columns of rows that are `stride` apart.
void scale_rows(Cpu, int rows, int width, int stride, const float* factors, float* x);
void soft_cap(Cpu, int rows, int width, float cap, float* x);
void layer_norm(Cpu, int rows, int width, const float* x, Norm, const float* bias, float* out);
void gelu(Cpu, int rows, int width, bool approximate, float* x);
// `bounds` holds each column's least value, then each one's greatest. x may be `out`.
void clamp(Cpu, int rows, int width, const float* x, const float* bounds, float* out);
void mtp_norm_concat(Cpu, int rows, int width, const float* embeddings, Norm embedding_norm,
                     const float* hidden, const int32_t* hidden_rows, Norm hidden_norm, float* out);
// Returns how many values were clipped.
int64_t rope_and_cache(Cpu, int rows, float* qkv, int heads, RopeTable, KvCache,
                       const int32_t* slots);
void read_kv(Cpu, int rows, KvCache, const int32_t* slots, float* out);
void attention(Cpu, int rows, const Attention&, BlockTables);
// Moves in order, which is safe when compacting a path towards its root.
void move_kv(int moves, KvCache, const int32_t* sources, const int32_t* destinations);

}  // namespace fdmtp
