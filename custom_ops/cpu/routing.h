// Chooses one row's experts. backend/layers.py's Routing gives the rule.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

namespace fdmtp {

struct Routing {
  int experts;
  int chosen;
  int groups;
  int chosen_groups;
  bool sigmoid;
  bool normalize;
  float scale;
  const float* bias;
};

// Takes the `wanted` highest, the first among equals, and leaves -inf in their places.
inline void take_highest(float* values, int size, int wanted, int32_t* indices) {
  for (int rank = 0; rank < wanted; ++rank) {
    indices[rank] = std::max_element(values, values + size) - values;
    values[indices[rank]] = -INFINITY;
  }
}

// `scratch` holds three floats and `indices` one integer for each expert.
inline void route_row(const Routing& routing, const float* logits, float* scratch, int32_t* indices,
                      int32_t* chosen, float* weights) {
  const int experts = routing.experts, size = experts / routing.groups;
  float *scores = scratch, *ranks = scores + experts, *group_ranks = ranks + experts;
  const float peak = *std::max_element(logits, logits + experts);
  for (int i = 0; i < experts; ++i)
    scores[i] = routing.sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - peak);
  const float total = routing.sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.0f);
  for (int i = 0; i < experts; ++i) ranks[i] = (scores[i] /= total) + routing.bias[i];

  if (routing.chosen_groups < routing.groups) {
    for (int group = 0; group < routing.groups; ++group) {
      float best = -INFINITY, second = -INFINITY;
      for (int i = group * size; i < (group + 1) * size; ++i) {
        second = std::max(second, std::min(best, ranks[i]));
        best = std::max(best, ranks[i]);
      }
      group_ranks[group] = best + second;
    }
    take_highest(group_ranks, routing.groups, routing.groups, indices);
    for (int rank = routing.chosen_groups; rank < routing.groups; ++rank)
      std::fill_n(ranks + indices[rank] * size, size, -INFINITY);
  }

  take_highest(ranks, experts, routing.chosen, chosen);
  float sum = 0;
  for (int i = 0; i < routing.chosen; ++i) sum += scores[chosen[i]];
  const float factor = routing.scale / (routing.normalize ? std::max(sum, 1e-20f) : 1);
  for (int i = 0; i < routing.chosen; ++i) weights[i] = scores[chosen[i]] * factor;
}

}  // namespace fdmtp
