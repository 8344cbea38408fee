#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "scratch.h"

namespace fdmtp {
namespace {

// Weights are relative to the likeliest token's. The kernels round anything below e^-80 to zero.
constexpr float kSmallestWeight = 1e-36f;

thread_local Scratch logit_scratch, weight_scratch, index_scratch;

struct LogSoftmax {
  float peak;
  float log_total;
  float operator()(float value) const { return value - peak - log_total; }
};

struct Row {
  const Kernels& kernels;
  int columns;
  float* weights;
  int32_t* indices;

  // Lowers a floor until the weights above it are `enough`, so that the vocabulary is never sorted.
  template <class Enough>
  int collect_heaviest(Enough enough) const {
    for (float floor = 1.0f / 64;; floor /= 16) {
      const int count = kernels.select_at_least(weights, columns, floor, indices);
      if (floor < kSmallestWeight || enough(count)) return count;
    }
  }

  // Orders the first `wanted` of `count` indices by falling value, then by rising index.
  void rank(const float* values, int wanted, int count) const {
    const auto before = [&](int a, int b) {
      return values[a] > values[b] || (!(values[a] < values[b]) && a < b);
    };
    std::partial_sort(indices, indices + wanted, indices + count, before);
  }

  LogSoftmax weigh(const float* values) const {
    const float peak = values[kernels.argmax(values, columns)];
    return {peak, std::log(kernels.exponentials(values, columns, peak, 1, weights))};
  }

  // After weigh(), puts the largest values' columns first in `indices`.
  void find_best(const float* values, int wanted) const {
    if (wanted == 0) return;
    int count = collect_heaviest([&](int found) { return found >= wanted; });
    if (count < wanted) std::iota(indices, indices + (count = columns), 0);
    rank(values, wanted, count);
  }

  double mass(int count) const {
    double total = 0;
    for (int i = 0; i < count; ++i) total += weights[indices[i]];
    return total;
  }

  // The least weight that top_k, top_p and min_p keep. Ties at the edge are all kept.
  float weight_floor(SampleFloats floats, int64_t top_k, double total) const {
    const float floor = std::max(floats.min_p, kSmallestWeight);
    int kept;
    if (top_k > 0 && top_k < columns) {
      const int count = collect_heaviest([&](int found) { return found >= top_k; });
      kept = std::min<int>(top_k, count);
      rank(weights, kept, count);
      total = mass(kept);
    } else if (floats.top_p < 1) {
      kept = collect_heaviest([&](int found) { return mass(found) >= floats.top_p * total; });
      rank(weights, kept, kept);
    } else {
      return floor;
    }
    if (kept == 0) return floor;
    int last = 0;
    for (double sum = weights[indices[0]]; last + 1 < kept && sum < floats.top_p * total;)
      sum += weights[indices[++last]];
    return std::max(floor, weights[indices[last]]);
  }
};

const float* apply_edits(const Sampling& args, const float* logits, SampleInts ints) {
  if (ints.first_edit == ints.end_edit && ints.first_mask_byte < 0) return logits;
  float* edited = logit_scratch.get<float>(args.columns);
  std::copy_n(logits, args.columns, edited);
  for (int64_t i = ints.first_edit; i < ints.end_edit; ++i) {
    float& logit = edited[args.edit_columns[i]];
    const LogitEdit edit = args.edits[i];
    logit =
        (logit > 0 ? logit / edit.repetition_penalty : logit * edit.repetition_penalty) + edit.bias;
  }
  if (ints.first_mask_byte < 0) return edited;
  const uint8_t* mask = args.masks + ints.first_mask_byte;
  for (int column = 0; column < args.columns; ++column) {
    const int token = args.token_of_column ? args.token_of_column[column] : column;
    if (!(mask[token / 8] >> token % 8 & 1)) edited[column] = -INFINITY;
  }
  return edited;
}

int choose(const Row& row, const float* logits, SampleFloats floats, SampleInts ints) {
  const int likeliest = row.kernels.argmax(logits, row.columns);
  if (floats.temperature == 0 || !std::isfinite(logits[likeliest])) return likeliest;
  const float total = row.kernels.exponentials(logits, row.columns, logits[likeliest],
                                               1 / floats.temperature, row.weights);
  return row.kernels.draw(row.weights, row.columns, row.weight_floor(floats, ints.top_k, total),
                          ints.noise_key);
}

void sample_row(const Row& row, const Sampling& args, size_t index) {
  const float* logits = args.logits + index * args.columns;
  const SampleInts ints = args.ints[index];
  int32_t* tokens = args.tokens + index * args.result_width;
  float* logprobs = args.logprobs + index * args.result_width;
  tokens[0] = choose(row, apply_edits(args, logits, ints), args.floats[index], ints);
  if (ints.num_logprobs < 0) return;

  // Logprobs describe the model: they come before edits, temperature and filters.
  const LogSoftmax log_softmax = row.weigh(logits);
  logprobs[0] = log_softmax(logits[tokens[0]]);
  const int wanted = std::min<int>(ints.num_logprobs, args.columns);
  row.find_best(logits, wanted);
  for (int i = 0; i < wanted; ++i) {
    tokens[i + 1] = row.indices[i];
    logprobs[i + 1] = log_softmax(logits[row.indices[i]]);
  }
}

void rank_row(const Row& row, const Sampling& args, size_t index) {
  const SampleFloats floats = args.floats[index];
  const SampleInts ints = args.ints[index];
  const float* scores = apply_edits(args, args.logits + index * args.columns, ints);
  if (floats.temperature > 0) {
    float floor = -INFINITY;
    if (floats.top_p < 1 || floats.min_p > 0 || ints.top_k > 0) {
      const float peak = scores[row.kernels.argmax(scores, row.columns)];
      const float total =
          row.kernels.exponentials(scores, row.columns, peak, 1 / floats.temperature, row.weights);
      // A little lower, so that rounding cannot drop the token on the edge.
      floor =
          peak + floats.temperature * std::log(row.weight_floor(floats, ints.top_k, total)) - 1e-4f;
    }
    float* noisy = logit_scratch.get<float>(args.columns);
    row.kernels.add_noise(scores, args.token_of_column, row.columns, floor, floats.temperature,
                          ints.noise_key, noisy);
    scores = noisy;
  }
  const LogSoftmax log_softmax = row.weigh(scores);
  const int wanted = std::min(args.result_width, args.columns);
  row.find_best(scores, wanted);
  for (int i = 0; i < args.result_width; ++i) {
    const int column = row.indices[i < wanted ? i : 0];
    args.tokens[index * args.result_width + i] = args.token_of_column[column];
    args.logprobs[index * args.result_width + i] =
        i < wanted ? log_softmax(scores[column]) : -INFINITY;
  }
}

}  // namespace

void sample(Cpu cpu, int rows, const Sampling& args) {
  cpu.pool.for_each(rows, [&](int index) {
    const Row row = {cpu.kernels, args.columns, weight_scratch.get<float>(args.columns),
                     index_scratch.get<int32_t>(args.columns)};
    (args.token_of_column ? rank_row : sample_row)(row, args, index);
  });
}

}  // namespace fdmtp
