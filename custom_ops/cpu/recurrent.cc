#include "recurrent.h"

#include <algorithm>
#include <cmath>

#include "scratch.h"

namespace fdmtp {
namespace {

// Under this decay a step forgets everything, which keeps denormals out of the state.
constexpr float kLeastLogDecay = -30;

thread_local Scratch run_scratch, strip_scratch, path_scratch, rate_scratch;

// One sequence's rows: its real tokens, and then its drafts.
struct Run {
  int first, first_draft, end;
};

struct Runs {
  const Run* items;
  int count;
};

Runs find_runs(StateRows rows) {
  Run* runs = run_scratch.get<Run>(rows.count);
  int count = 0;
  for (int row = 0; row < rows.count; ++row) {
    if (row == 0 || rows.states[row] != rows.states[row - 1]) runs[count++] = {row, row, row};
    runs[count - 1].first_draft += rows.parents[row] < 0;
    ++runs[count - 1].end;
  }
  return {runs, count};
}

// The input that lies `distance` tokens before a row, or null before the sequence's start.
const float* input_before(StateRows rows, const Convolution& args, int row, int distance) {
  for (; distance; --distance) {
    if (rows.parents[row] >= 0) {
      row = rows.parents[row];
    } else if (row && rows.states[row - 1] == rows.states[row]) {
      --row;
    } else if (rows.sources[row] < 0) {
      return nullptr;
    } else {
      return args.states +
             (size_t(rows.sources[row] + 1) * (args.taps - 1) - distance) * args.channels;
    }
  }
  return args.x + size_t(row) * args.channels;
}

struct Rates {
  float decay, beta;
};

Rates rates_of(const DeltaRule& args, size_t row, int head) {
  const float* gates = args.gates + 2 * row * args.value_heads + head;
  const float a = gates[args.value_heads] + args.rates[args.value_heads + head];
  const float log_decay = -args.rates[head] * (a > 20 ? a : std::log1p(std::exp(a)));
  return {log_decay < kLeastLogDecay ? 0 : std::exp(log_decay), 1 / (1 + std::exp(-gates[0]))};
}

void run_head(Cpu cpu, StateRows rows, const DeltaRule& args, Run run, int head) {
  const int strips = state_strips(args.value_dim), key_size = args.key_heads * args.key_dim;
  const size_t strip_size = args.key_dim * kStateStrip;
  const size_t value_size = args.value_heads * args.value_dim;
  const int key_head = head / (args.value_heads / args.key_heads);
  float* scratch = strip_scratch.get<float>(strip_size);
  int* path = path_scratch.get<int>(run.end - run.first);
  Rates* rates = rate_scratch.get<Rates>(run.end - run.first);
  for (int row = run.first; row < run.end; ++row)
    rates[row - run.first] = rates_of(args, row, head);

  for (int strip = 0; strip < strips; ++strip) {
    const auto strip_of = [&](size_t state) {
      return args.states + ((state * args.value_heads + head) * strips + strip) * strip_size;
    };
    const auto step = [&](size_t row, const float* before, float* after) {
      const float* qkv = args.qkv + row * (2 * key_size + value_size);
      const float* query = qkv + key_head * args.key_dim;
      const int column = head * args.value_dim + strip * kStateStrip;
      const Rates own = rates[row - run.first];
      cpu.kernels.delta_step({query, query + key_size, qkv + 2 * key_size + column, args.key_dim,
                              args.value_dim - strip * kStateStrip, own.decay, own.beta,
                              args.out + row * value_size + column},
                             before, after);
    };
    float* state = strip_of(rows.states[run.first]);
    const int source = rows.sources[run.first];
    if (source < 0) std::fill_n(state, strip_size, 0.0f);
    step(run.first, source < 0 ? state : strip_of(source), state);
    for (int row = run.first + 1; row < run.first_draft; ++row) step(row, state, state);

    // The scratch holds the state after the row before. A new branch walks down from the root.
    for (int row = run.first_draft; row < run.end; ++row) {
      int depth = 0, node = row;
      do {
        path[depth++] = node;
        node = rows.parents[node];
      } while (node >= run.first_draft && node != row - 1);
      for (const float* before = node < run.first_draft ? state : scratch; depth; before = scratch)
        step(path[--depth], before, scratch);
    }
  }
}

}  // namespace

void causal_conv(Cpu cpu, StateRows rows, const Convolution& args) {
  cpu.pool.for_each(rows.count, [&](int row) {
    const float** taps = path_scratch.get<const float*>(args.taps);
    for (int tap = 0; tap < args.taps; ++tap)
      taps[tap] = input_before(rows, args, row, args.taps - 1 - tap);
    cpu.kernels.convolve(taps, args.weights, args.taps, args.channels,
                         args.out + size_t(row) * args.channels);
  });
  const Runs runs = find_runs(rows);
  cpu.pool.for_each(runs.count, [&](int index) {
    const int last = runs.items[index].first_draft - 1, kept = args.taps - 1;
    float* place = args.states + size_t(rows.states[last]) * kept * args.channels;
    // Oldest first, since a state may be its own source.
    for (int distance = kept - 1; distance >= 0; --distance, place += args.channels) {
      if (const float* input = input_before(rows, args, last, distance)) {
        std::copy_n(input, args.channels, place);
      } else {
        std::fill_n(place, args.channels, 0.0f);
      }
    }
  });
}

void gated_delta_rule(Cpu cpu, StateRows rows, const DeltaRule& args) {
  const Runs runs = find_runs(rows);
  cpu.pool.for_each(runs.count * args.value_heads, [&](int chunk) {
    run_head(cpu, rows, args, runs.items[chunk % runs.count], chunk / runs.count);
  });
}

}  // namespace fdmtp
