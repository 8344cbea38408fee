// A transformer's operations over plain pointers: they cut the work up and hand it to the kernels.
#pragma once

#include "kernels/kernels.h"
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

void pack_matrix(Cpu, MatrixShape, WeightSource, uint8_t* weights);
void embed(Cpu, int rows, MatrixShape, const uint8_t* weights, const int32_t* ids, float* out);
void linear(Cpu, int rows, const float* x, Norm, Product);
void rms_norm(Cpu, int rows, int width, const float* x, Norm, float* out);
void mtp_norm_concat(Cpu, int rows, int width, const float* embeddings, Norm embedding_norm,
                     const float* hidden, const int32_t* hidden_rows, Norm hidden_norm, float* out);
// Returns how many values were clipped.
int64_t rope_and_cache(Cpu, int rows, float* qkv, int heads, const float* rope_table, KvCache,
                       const int32_t* positions, const int32_t* slots);
void read_kv(Cpu, int rows, KvCache, const int32_t* slots, float* out);
void attention(Cpu, int rows, const Attention&, BlockTables);
// Moves in order, which is safe when compacting a path towards its root.
void move_kv(int moves, KvCache, const int32_t* sources, const int32_t* destinations);

}  // namespace fdmtp
