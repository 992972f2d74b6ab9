// Some sequences as one forest, in which each distinct prefix stands once.
#pragma once

#include "batch/prefixes.h"

namespace treadle {

struct Origin {
  int32_t sequence = 0;
  int32_t index = 0;  // Among its targets, or its tokens.
};

struct MicroBatch {
  Forest forest;
  Targets targets;
  std::vector<Origin> origins;      // One for each target.
  std::vector<Origin> row_origins;  // One for each row, in one of the sequences that share it.

  // The rest is filled under Coverage::whole.
  Targets second_targets;           // Each label again, from the row two before it.
  Tokens next_tokens;               // By row; 0 at a sequence's end.
  std::vector<float> multiplicity;  // By row: how many sequences share it.
  // Every pair of a sequence and one of its rows.
  std::vector<int32_t> member_rows;
  std::vector<int32_t> member_sequences;
};

// Each of `members` must have a token to feed.
MicroBatch merge_sequences(const Prefixes& prefixes, std::vector<int32_t> members);

}  // namespace treadle
