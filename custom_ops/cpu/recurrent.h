// The ops of a recurrent layer. backend/recurrent.py says what they compute.
#pragma once

#include "layers.h"

namespace fdmtp {

struct StateRows {
  int count;
  const int32_t* parents;
  const int32_t* sources;  // negative for a state of zeros
  const int32_t* states;
};

struct Convolution {
  const float* x;
  const float* weights;  // [taps, channels], the oldest tap first
  int taps;
  int channels;
  float* states;  // [state][taps - 1][channel]
  float* out;
};

struct DeltaRule {
  const float* qkv;
  const float* gates;  // for each row, every head's b and then every head's a
  const float* rates;  // every head's exp(A_log), and then every head's dt_bias
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  float* states;  // [state][value head][strip][key_dim][kStateStrip]
  float* out;
};

inline int state_strips(int value_dim) { return (value_dim + kStateStrip - 1) / kStateStrip; }

void causal_conv(Cpu, StateRows, const Convolution&);
void gated_delta_rule(Cpu, StateRows, const DeltaRule&);

}  // namespace fdmtp
