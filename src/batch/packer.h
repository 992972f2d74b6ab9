// Packs sequences, with their shared prompts, into forests of bounded size.
#pragma once

#include <span>
#include <vector>

#include "batch/forest.h"

namespace treadle {

// A label that makes its token no target, as in transformers.
inline constexpr int32_t kMasked = -100;

// A continuation of a trunk. labels[i] is the target in the place of tokens[i], or kMasked.
// Without labels it holds no target.
struct Branch {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;
};

// Sequences with a common start of at least one token, which holds no target. A GRPO group is a
// prompt with its completions; an SFT row is its first token with one branch.
struct Tree {
  std::span<const int32_t> trunk;
  std::vector<Branch> branches;
};

// Which label a target came from.
struct Origin {
  int32_t tree = 0;
  int32_t branch = 0;
  int32_t offset = 0;
};

struct MicroBatch {
  Forest forest;
  Targets targets;
  std::vector<Origin> origins;  // One for each target.
  // One for each row, whose offset is its position; a shared row goes by its first branch.
  std::vector<Origin> row_origins;

  // The rest is filled under Coverage::whole.
  Targets second_targets;           // Each label again, from the row two before it.
  Tokens next_tokens;               // By row; 0 at a sequence's end.
  std::vector<float> multiplicity;  // By row: how many sequences share it.
  // Every pair of a sequence and one of its rows.
  std::vector<int32_t> member_rows;
  std::vector<int32_t> member_sequences;
};

enum class Coverage {
  targets,  // Tokens that no target depends on are left out.
  // Every token, for losses that cover them all. Each branch repeats its trunk's last token, so
  // that every row has one next token.
  whole,
};

// What a token costs, each key that it sees, and each target.
struct TokenCosts {
  double token = 1;
  double pair = 0;
  double target = 0;
};

// The ranks that share out the micro-batches.
struct PackOptions {
  int replicas = 1;
  int replica = 0;
  int at_least = 1;  // Micro-batches for each replica, as far as there are trees to fill them.
  TokenCosts costs;
};

// Each target lands in exactly one micro-batch, and a branch is never cut. A tree above the budget
// splits and repeats its trunk; a single sequence above it gets a micro-batch to itself.
//
// Returns one replica's micro-batches. All replicas get the same number, of about equal cost, and
// some may be empty.
std::vector<MicroBatch> pack(std::span<const Tree> trees, int64_t token_budget,
                             Coverage coverage = Coverage::targets,
                             const PackOptions& options = {});

}  // namespace treadle
