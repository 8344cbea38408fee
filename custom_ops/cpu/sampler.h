#pragma once

#include "layers.h"

namespace fdmtp {

// backends/cpu.py fills these records, field by field in this order.
struct SampleFloats {
  float temperature;
  float top_p;
  float min_p;
};

struct SampleInts {
  int64_t noise_key;
  int64_t top_k;         // 0 keeps every token
  int64_t num_logprobs;  // -1 skips logprobs altogether
  int64_t first_edit;
  int64_t end_edit;
  int64_t first_mask_byte;  // -1 allows every token
};

struct LogitEdit {
  float repetition_penalty;
  float bias;
};

struct Sampling {
  const float* logits;
  int columns;
  const int32_t* token_of_column;  // given for ranking drafts, and only then
  const SampleFloats* floats;
  const SampleInts* ints;
  const int32_t* edit_columns;
  const LogitEdit* edits;
  const uint8_t* masks;  // a bit for each token id
  // Per row, `result_width` entries: the sampled token and then the likeliest ones, or the
  // best drafts.
  int result_width;
  int32_t* tokens;
  float* logprobs;
};

void sample(Cpu, int rows, const Sampling&);

}  // namespace fdmtp
