// Takes every CPU op through odd shapes, for `make sanitize` and `make test-arm`. Buffers have
// their exact sizes. Each result must be the same on one thread and on more threads than there are
// cores, and close to that of the plain kernels, which the conformance checks compare with NumPy.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "../../custom_ops/cpu/isa.h"
#include "../../custom_ops/cpu/kv_layout.h"
#include "../../custom_ops/cpu/recurrent.h"
#include "../../custom_ops/cpu/sampler.h"

namespace fdmtp {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;
using Bytes = std::vector<uint8_t>;

constexpr int kSeeds = 60;

struct Random {
  std::mt19937 engine;

  int from(int low, int high) { return low + engine() % (high - low + 1); }

  Floats floats(size_t size, float low = -1, float high = 1) {
    Floats values(size);
    for (float& value : values) value = std::uniform_real_distribution<float>(low, high)(engine);
    return values;
  }

  Ints order(int size) {
    Ints values(size);
    std::iota(values.begin(), values.end(), 0);
    std::shuffle(values.begin(), values.end(), engine);
    return values;
  }
};

Floats joined(std::initializer_list<Floats> parts) {
  Floats all;
  for (const Floats& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// Like a real checkpoint's, these weights are bf16.
bool pack_stack(Cpu cpu, Random random, MatrixShape shape, int experts, Bytes& stack) {
  const size_t size = cpu.kernels.matrix_layout(shape).bytes, height = shape.outputs << shape.gated;
  const int tiny = random.from(0, 12);  // exceptions for 12 bits, which may be too many
  stack = Bytes(experts * size);
  for (int expert = 0; expert < experts; ++expert) {
    Floats weights = random.floats(height * shape.inputs), bias = random.floats(height);
    for (int i = 0; i < tiny; ++i) weights[random.from(0, weights.size() - 1)] = 1e-9f;
    std::vector<uint16_t> halves;
    for (float& weight : weights) {
      halves.push_back(same_bits<uint32_t>(weight) >> 16);
      weight = same_bits<float>(uint32_t{halves.back()} << 16);
    }
    const FloatType type = expert % 2 ? kSingle : kBrainFloat;
    std::vector<const uint8_t*> rows;
    for (size_t at = 0; at < weights.size(); at += shape.inputs)
      rows.push_back(type == kSingle ? (uint8_t*)&weights[at] : (uint8_t*)&halves[at]);
    if (!pack_matrix(cpu, shape, {rows.data(), type, bias.data()}, &stack[expert * size]))
      return false;
  }
  return true;
}

Floats products(Cpu cpu, Random& random) {
  MatrixShape shape = {random.from(1, 70), random.from(1, 200), 4 * random.from(1, 4),
                       random.from(0, 1) == 1, Activation(random.from(0, 2))};
  const int rows = random.from(1, 60), experts = 6, chosen = 2;
  Bytes stack;
  while (!pack_stack(cpu, random, shape, experts, stack)) shape.bits = 16;
  const uint8_t* last = &stack[stack.size() / experts * (experts - 1)];
  Floats x = random.floats(rows * shape.inputs), out(rows * shape.outputs);
  if (shape.bits > 4 && !shape.gated)
    embed(cpu, rows, shape, last, Ints(rows, shape.outputs - 1).data(), x.data());
  const Floats gain = random.floats(shape.inputs);
  linear(cpu, rows, x.data(), {gain.data(), 1e-5f}, {shape, last, nullptr, out.data(), true});
  Floats alone(shape.outputs);
  linear(cpu, 1, x.data(), {gain.data(), 1e-5f}, {shape, last, nullptr, alone.data(), true});
  if (!std::equal(alone.begin(), alone.end(), out.begin())) return {NAN};

  const Floats logits = random.floats(rows * experts), bias = random.floats(experts);
  Ints choices(rows * chosen);
  Floats shares(rows * chosen), parts(rows * chosen * shape.outputs);
  const Routing routing = {experts,     chosen, 3, random.from(1, 3),
                           shape.gated, true,   2, bias.data()};
  route(cpu, rows, logits.data(), routing, choices.data(), shares.data());
  grouped_linear(cpu, rows, x.data(), {choices.data(), chosen, experts, true},
                 {shape, stack.data(), nullptr, parts.data()});
  add_weighted(cpu, rows, shape.outputs, chosen, parts.data(), shares.data(), out.data());
  return out;
}

Floats block_products(Cpu cpu, Random& random) {
  constexpr int kBytes[] = {18, 20, 22, 24, 34, 144, 176, 210, 18, 136, 17, 17, 68, 132, 132};
  const auto type = BlockType(random.from(kQ4_0, kFloat8));
  const int size = type >= kUint4 ? 128 : kBytes[type] > 100 ? 256 : 32, blocks = random.from(1, 3);
  MatrixShape shape = {random.from(1, 70),
                       size * blocks - random.from(0, 31),
                       kBlockBits,
                       random.from(0, 1) == 1,
                       kSilu,
                       type,
                       size,
                       size * blocks,
                       random.from(0, 1) == 1};
  Bytes stored((shape.outputs << shape.gated) * blocks * kBytes[type]);
  for (uint8_t& byte : stored) byte = random.from(1, 50);
  std::vector<const uint8_t*> stored_rows;
  for (size_t at = 0; at < stored.size(); at += blocks * kBytes[type])
    stored_rows.push_back(&stored[at]);
  Ints order(shape.columns);
  for (int column = 0; column < shape.columns; ++column) {
    const int input = 2 * random.from(-1, shape.inputs / 2) + column % 2;
    order[column] = input < 0 || input >= shape.inputs ? -1 : input;
  }
  Bytes packed(cpu.kernels.matrix_layout(shape).bytes);
  pack_matrix(cpu, shape, {stored_rows.data(), kSingle, nullptr, order.data()}, packed.data());
  const int32_t rows = random.from(1, 40), id = shape.outputs / 2;
  Floats x(rows * shape.inputs), out(rows * shape.outputs), embedded(shape.inputs);
  // Every set rounds these exactly: each is 0 or 1 in size, and has a neighbour of 0.
  for (int row = 0; row < rows; ++row) {
    for (int i = row % 2; i < shape.inputs; i += 2) x[row * shape.inputs + i] = random.from(-1, 1);
  }
  if (!shape.gated) embed(cpu, 1, shape, packed.data(), &id, embedded.data());
  linear(cpu, rows, x.data(), {}, {shape, packed.data(), nullptr, out.data()});
  return joined({out, embedded});
}

// A new sequence, and one that goes on from another state and ends in a tree of drafts.
Floats recurrence(Cpu cpu, Random& random) {
  const int key_heads = random.from(1, 2), heads = key_heads * random.from(1, 3);
  const int key_dim = random.from(1, 20), value_dim = random.from(1, 70), taps = random.from(2, 4);
  const int first = random.from(1, 5), real = first + random.from(1, 5);
  const int rows = real + random.from(0, 9), channels = 2 * key_heads * key_dim + heads * value_dim;
  Ints parents(rows), sources(rows), states(rows);
  for (int row = 0; row < rows; ++row) {
    parents[row] = row < real ? -1 : random.from(real - 1, row - 1);
    sources[row] = row < first ? -1 : 1;
    states[row] = row < first ? 0 : 2;
  }
  const StateRows layout = {rows, parents.data(), sources.data(), states.data()};
  const Floats x = random.floats(rows * channels), weights = random.floats(taps * channels);
  const Floats gates = random.floats(rows * 2 * heads), rates = random.floats(2 * heads, 0, 2);
  Floats inputs = random.floats(3 * (taps - 1) * channels), qkv(x.size());
  Floats memory = random.floats(3 * heads * state_strips(value_dim) * key_dim * kStateStrip);
  Floats out(rows * heads * value_dim);
  causal_conv(cpu, layout, {x.data(), weights.data(), taps, channels, inputs.data(), qkv.data()});
  gated_delta_rule(cpu, layout,
                   {qkv.data(), gates.data(), rates.data(), key_heads, heads, key_dim, value_dim,
                    memory.data(), out.data()});
  return joined({inputs, memory, out});
}

Floats norms(Cpu cpu, Random& random) {
  const int rows = random.from(1, 20), heads = random.from(1, 3), dim = 2 * random.from(1, 20);
  const int width = heads * dim, rotated = 2 * random.from(1, dim / 2);
  const Floats gain = random.floats(width), table = random.floats(rows * rotated);
  const Norm norm = {gain.data(), 1e-5f};
  const Ints order = random.order(rows);
  Floats x = random.floats(rows * width), normed(x.size()), both(2 * x.size());
  norm_heads(cpu, rows, width, heads, dim, x.data(), norm);
  rotate(cpu, rows, x.data(), heads, dim, {table.data(), rotated, order.data()});
  rms_norm(cpu, rows, width, x.data(), norm, normed.data());
  gate(cpu, rows, dim, Activation(random.from(0, 3)), normed.data(), x.data(), width, both.data());
  scale_rows(cpu, rows, dim, width, both.data(), x.data());
  soft_cap(cpu, rows, width, 2, x.data());
  const Floats bounds = random.floats(2 * width);
  layer_norm(cpu, rows, width, x.data(), norm, bounds.data(), x.data());
  gelu(cpu, rows, width, random.from(0, 1), x.data());
  clamp(cpu, rows, width, normed.data(), bounds.data(), normed.data());
  mtp_norm_concat(cpu, rows, width, x.data(), norm, normed.data(), order.data(), norm, both.data());
  return both;
}

// One sequence in shuffled blocks, which ends in a tree of drafts.
Floats attention_over_a_tree(Cpu cpu, Random& random) {
  const KvType type = KvType(random.from(0, 2));
  const int dim = 2 * random.from(2, 40), rank = random.from(0, 3) ? 0 : random.from(1, dim - 2);
  const int kv_heads = rank ? 1 : random.from(1, 3), heads = kv_heads * random.from(1, 7);
  const int block_size = 16 * random.from(1, 3), prompt = random.from(1, 300);
  const int rows = prompt + random.from(0, 9), blocks = (rows + block_size - 1) / block_size;
  KvCache cache = kv_cache(nullptr, type, kv_heads, dim, block_size, rank, nullptr);
  Bytes memory(blocks * kv_heads * head_bytes(cache));
  const Floats scales = random.floats(2 * slot_width(cache), 0.005f, 0.02f);
  cache.data = memory.data();
  cache.scales = type == kFloat16 ? nullptr : scales.data();

  const Ints table = random.order(blocks), table_of_row(rows);
  const int window = random.from(1, 500);
  const Floats sinks = random.floats(heads);
  Ints positions(rows), slots(rows), parents(rows), ranges(2 * rows);
  for (int row = 0; row < rows; ++row) {
    parents[row] = row < prompt ? -1 : random.from(prompt - 1, row - 1);
    positions[row] = row < prompt ? row : positions[parents[row]] + 1;
    slots[row] = table[row / block_size] * block_size + row % block_size;
    ranges[2 * row] = std::max(0, positions[row] + 1 - window);
    ranges[2 * row + 1] = positions[row] + 1;
  }
  const Floats turns = random.floats(rows * 2);
  const RopeTable rope = {turns.data(), 2, positions.data()};
  Floats written = random.floats(rows * ((rank ? 0 : heads * dim) + slot_width(cache)));
  rope_and_cache(cpu, rows, written.data(), rank ? 0 : heads, rope, cache, slots.data());
  const Floats queries = rank ? random.floats(rows * heads * dim) : written;
  Floats out(rows * heads * (rank ? rank : dim)), stored(rows * slot_width(cache));
  attention(
      cpu, rows,
      {queries.data(), heads, cache, ranges.data(), positions.data(), slots.data(), parents.data(),
       out.data(), 0.1f, int(queries.size() / rows), window % 2 ? sinks.data() : nullptr},
      {table.data(), blocks, table_of_row.data()});
  // One stream's step, whose keys are shared out among the threads. Its rows must not notice.
  Floats again(out.size());
  const int first = prompt - 1, width = queries.size() / rows, out_width = out.size() / rows;
  Ints own_parents(parents.begin() + first, parents.end());
  for (int32_t& parent : own_parents) parent -= parent < 0 ? 0 : first;
  attention(cpu, rows - first,
            {&queries[first * width], heads, cache, &ranges[2 * first], &positions[first],
             &slots[first], own_parents.data(), &again[first * out_width], 0.1f, width,
             window % 2 ? sinks.data() : nullptr},
            {table.data(), blocks, table_of_row.data()});
  if (!std::equal(out.begin() + first * out_width, out.end(), again.begin() + first * out_width))
    return {NAN};
  move_kv(1, cache, &slots.back(), &slots.front());
  read_kv(cpu, rows, cache, slots.data(), stored.data());
  return joined({out, stored});
}

Floats sampling(Cpu cpu, Random& random) {
  const int rows = random.from(1, 9), columns = random.from(1, 3000), width = random.from(1, 21);
  const Floats logits = random.floats(rows * columns, -9, 9);
  const Ints tokens_of_columns = random.order(columns), edited = {columns - 1};
  const LogitEdit edit = {1.3f, 2};
  const Bytes mask((columns + 7) / 8, 0x7f);
  std::vector<SampleFloats> floats;
  std::vector<SampleInts> ints;
  for (int row = 0; row < rows; ++row) {
    floats.push_back(
        {0.7f * random.from(0, 2), 0.5f * random.from(1, 2), 0.1f * random.from(0, 1)});
    ints.push_back({row, 30 * random.from(0, 2), random.from(-1, width - 1), 0, random.from(0, 1),
                    random.from(-1, 0)});
  }
  Ints tokens(rows * width);
  Floats logprobs(rows * width);
  sample(cpu, rows,
         {logits.data(), columns, random.from(0, 1) ? tokens_of_columns.data() : nullptr,
          floats.data(), ints.data(), edited.data(), &edit, mask.data(), width, tokens.data(),
          logprobs.data()});
  return joined({logprobs, Floats(tokens.begin(), tokens.end())});
}

struct Case {
  const char* name;
  Floats (*body)(Cpu, Random&);
  double tolerance;  // Products round their inputs to 8 or 16 bits, and each set in its own way.
};

constexpr Case kCases[] = {{"products", products, 0.02},
                           {"block products", block_products, 1e-3},
                           {"recurrence", recurrence, 1e-4},
                           {"norms", norms, 1e-4},
                           {"attention", attention_over_a_tree, 1e-3},
                           {"sampling", sampling, 1e-5}};

// Relative to the size of `expected`. It is NaN if either holds one.
double distance(const Floats& found, const Floats& expected) {
  double errors = found.size() == expected.size() ? 0 : NAN, sizes = 1e-30;
  for (size_t i = 0; i < std::min(found.size(), expected.size()); ++i) {
    if (found[i] != expected[i]) errors += std::pow(double(found[i]) - expected[i], 2);
    if (std::isfinite(expected[i])) sizes += std::pow(expected[i], 2);
  }
  return std::sqrt(errors / sizes);
}

// On new threads, whose scratch memory has not yet grown past what this case asks for.
Floats run(Case each, const Kernels& kernels, int threads, int seed) {
  Floats result;
  std::thread([&] {
    ThreadPool pool(threads);
    Random random = {std::mt19937(seed)};
    result = each.body({kernels, pool}, random);
  }).join();
  return result;
}

}  // namespace
}  // namespace fdmtp

int main() {
  using namespace fdmtp;
  const int many = 2 * std::thread::hardware_concurrency() + 1;
  int failures = 0;
  for (int isa = kPlain; isa < kNumIsas; ++isa) {
    const Kernels* kernels = find_kernels(isa);
    if (!kernels) continue;
    for (const Case each : kCases) {
      double furthest = 0;
      for (int seed = 0; seed < kSeeds; ++seed) {
        const Floats alone = run(each, *kernels, 1, seed), shared = run(each, *kernels, many, seed);
        const double away = distance(alone, isa ? run(each, plain::kKernels, 1, seed) : alone);
        furthest = std::max(furthest, away);
        if (away <= each.tolerance && alone == shared) continue;
        std::printf("FAILED: seed %d is %g from plain%s\n", seed, away,
                    alone == shared ? "" : ", and depends on the threads");
        ++failures;
      }
      std::printf("instruction set %d, %s: within %.1g of plain\n", isa, each.name, furthest);
    }
  }
  std::printf("%d seeds on 1 and %d threads, %d failed\n", kSeeds, many, failures);
  return failures > 0;
}
