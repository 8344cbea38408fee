// The bookkeeping on either side of an MTP head, free of any device or framework.
#pragma once

#include <cstdint>

#include "shared.h"

namespace fdmtp {

constexpr int32_t kRejected = -1;

// A row stands if it is no draft, or if it holds the token that the target chose after its parent.
// Parents come before their children, and a rejected parent's entry matches no token.
FDMTP_SHARED inline int32_t next_token(int row, int32_t sampled, const int32_t* token_ids,
                                       const int32_t* parents, const int32_t* next_tokens) {
  const bool stands = parents[row] < 0 || next_tokens[parents[row]] == token_ids[row];
  return stands ? sampled : kRejected;
}

struct TargetRows {
  int count;
  const int32_t* next_tokens;
  const int32_t* positions;
  const int32_t* slots;
};

struct HeadRows {
  int32_t* hidden_rows;
  int32_t* token_ids;
  int32_t* positions;
  int32_t* slots;
};

// Pairs each standing target row with its next token, and returns their number. The `drafting`
// rows, given in rising order, come first, so that attention and the MLP can stop after them.
FDMTP_SHARED inline int build_mtp_rows(TargetRows target, int num_drafting, const int32_t* drafting,
                                       HeadRows head) {
  int placed_drafting = 0, count = num_drafting;
  for (int row = 0; row < target.count; ++row) {
    if (target.next_tokens[row] == kRejected) continue;
    const bool drafts = placed_drafting < num_drafting && drafting[placed_drafting] == row;
    const int to = drafts ? placed_drafting++ : count++;
    head.hidden_rows[to] = row;
    head.token_ids[to] = target.next_tokens[row];
    head.positions[to] = target.positions[row];
    head.slots[to] = target.slots[row];
  }
  return count;
}

}  // namespace fdmtp
