// Shares sequences out among micro-batches of bounded size, so that few tokens are repeated.
#pragma once

#include "batch/micro_batch.h"

namespace treadle {

// What a token costs, each key that it sees, and each target.
struct TokenCosts {
  double token = 1;
  double pair = 0;
  double target = 0;
};

struct PackOptions {
  int64_t token_budget = 4096;
  Coverage coverage = Coverage::targets;
  int together = 1;  // The sequences come in units of so many, and no unit is divided.
};

// The ranks that share out the micro-batches.
struct PackLayout {
  int replicas = 1;
  int replica = 0;
  int pipeline_ranks = 1;
  TokenCosts costs;
};

// Each sequence lies whole in one micro-batch, where it is merged with all that share a prefix. A
// tree above the budget is cut where that repeats the fewest tokens, and a single unit above it
// gets a micro-batch to itself. On several ranks, trees are cut further if the step then ends
// sooner.
//
// Returns one replica's micro-batches. All replicas get the same number, of about equal cost, and
// some may be empty.
std::vector<MicroBatch> pack(std::span<const Sequence> sequences, const PackOptions& options,
                             const PackLayout& layout = {});

}  // namespace treadle
