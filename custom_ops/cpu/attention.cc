// Shares attention out among threads: by KV head and rows, and by keys if that leaves some idle.
#include <algorithm>

#include "layers.h"
#include "scratch.h"

namespace fdmtp {
namespace {

constexpr int kRowsPerQueryGroup = 16;
// Several, so that a thread that runs late can be helped.
constexpr int kSpansPerThread = 4;
// Splitting costs a barrier and a copy of each tile's result, so it must save at least this share.
constexpr double kLeastSaving = 0.1;
constexpr size_t kMostResultBytes = 128 << 20;

thread_local Scratch chunk_scratch, group_scratch, span_scratch, result_scratch;

struct Groups {
  QueryGroup* items;
  int count = 0;

  QueryGroup* begin() const { return items; }
  QueryGroup* end() const { return items + count; }
};

void latent_attention(Cpu cpu, int rows, const Attention& args, BlockTables tables) {
  const int heads = cpu.kernels.latent_heads, per_row = chunks_of(args.heads, heads);
  cpu.pool.for_each(rows * per_row, [&](int chunk) {
    const int row = chunk / per_row;
    const int32_t* table = tables.blocks + size_t(tables.table_of_row[row]) * tables.width;
    float* scratch = chunk_scratch.get<float>((2 * heads + kLatentTile) * args.cache.head_dim);
    cpu.kernels.attend_latent(args, row, table, chunk % per_row * heads, scratch);
  });
}

int tiles_of(const QueryGroup& group) {
  return chunks_of(std::max(0, group.end_key - group.first_key), kKeyTile);
}

void find_keys(const Attention& args, QueryGroup& group) {
  const int32_t* range = args.key_ranges + 2 * group.first_row;
  int start = range[1] - 1;  // An empty range may start where the block table ends.
  for (int row = 0; row < group.rows; ++row, range += 2) {
    start = std::min(start, range[0]);
    group.end_key = std::max(group.end_key, range[1]);
  }
  group.first_key = std::max(0, start) / kKeyTile * kKeyTile;
}

Groups find_groups(int rows, const Attention& args, BlockTables tables) {
  Groups groups = {group_scratch.get<QueryGroup>(size_t(rows) * args.cache.kv_heads)};
  for (int row = 0; row < rows; ++row) {
    const int32_t* table = tables.blocks + size_t(tables.table_of_row[row]) * tables.width;
    QueryGroup* last = groups.count ? groups.end() - 1 : nullptr;
    if (last && last->block_table == table && last->rows < kRowsPerQueryGroup) {
      ++last->rows;
    } else {
      groups.items[groups.count++] = {row, 1, table};
    }
  }
  for (QueryGroup& group : groups) find_keys(args, group);
  for (int head = 1, per_head = groups.count; head < args.cache.kv_heads; ++head) {
    for (int i = 0; i < per_head; ++i)
      (groups.items[groups.count++] = groups.items[i]).kv_head = head;
  }
  return groups;
}

float* kernel_scratch(const Attention& args) {
  const int most_queries = kRowsPerQueryGroup * args.heads / args.cache.kv_heads;
  return chunk_scratch.get<float>((most_queries + kMaxTileRows) *
                                  (2 * args.cache.value_stride + 4));
}

void attend(Cpu cpu, const Attention& args, Groups groups) {
  cpu.pool.for_each(groups.count, [&](int chunk) {
    const QueryGroup next = groups.items[std::min(chunk + 1, groups.count - 1)];
    cpu.kernels.attend(args, groups.items[chunk], next, kernel_scratch(args));
  });
}

// Work is counted in rows times tiles.
bool leaves_threads_idle(Groups groups, int threads) {
  double total = 0, largest = 0;
  int most_tiles = 0;
  for (const QueryGroup& group : groups) {
    total += group.rows * tiles_of(group);
    largest = std::max<double>(largest, group.rows * tiles_of(group));
    most_tiles = std::max(most_tiles, tiles_of(group));
  }
  if (most_tiles < 2) return false;
  const double unsplit = std::max(largest, total / groups.count * chunks_of(groups.count, threads));
  return total / threads < (1 - kLeastSaving) * unsplit;
}

// Returns false, having done nothing, if the tiles' results would take too much memory.
bool attend_by_spans(Cpu cpu, const Attention& args, Groups groups) {
  const int heads = args.heads / args.cache.kv_heads;
  const size_t floats_per_row = heads * (kTileResultHeader + args.cache.value_stride);
  size_t floats = 0, tiles = 0;
  int most_rows = 0;
  for (const QueryGroup& group : groups) {
    floats += tiles_of(group) * (group.rows * floats_per_row);
    tiles += tiles_of(group);
    most_rows = std::max(most_rows, group.rows);
  }
  if (floats * sizeof(float) > kMostResultBytes) return false;

  const int span_keys = kKeyTile * std::max<int>(1, tiles / (kSpansPerThread * cpu.pool.size()));
  float* results = result_scratch.get<float>(floats);
  Groups spans = {span_scratch.get<QueryGroup>(tiles)};
  for (QueryGroup& group : groups) {
    group.tile_results = results;
    for (int key = group.first_key; key < group.end_key; key += span_keys) {
      QueryGroup& span = spans.items[spans.count++] = group;
      span.first_key = key, span.end_key = std::min(key + span_keys, group.end_key);
      span.tile_results = results;
      results += tiles_of(span) * (group.rows * floats_per_row);
    }
  }
  attend(cpu, args, spans);
  const int most_queries = most_rows * heads;
  cpu.pool.for_each(groups.count * most_queries, [&](int chunk) {
    const QueryGroup& group = groups.items[chunk / most_queries];
    if (const int query = chunk % most_queries; query < group.rows * heads)
      cpu.kernels.merge_tiles(args, group, query, kernel_scratch(args));
  });
  return true;
}

}  // namespace

void attention(Cpu cpu, int rows, const Attention& args, BlockTables tables) {
  if (args.cache.latent_rank) return latent_attention(cpu, rows, args, tables);
  const Groups groups = find_groups(rows, args, tables);
  if (leaves_threads_idle(groups, cpu.pool.size()) && attend_by_spans(cpu, args, groups)) return;
  attend(cpu, args, groups);
}

}  // namespace fdmtp
