// The data of one update, and the micro-batches that the packer would make of it.
#pragma once

#include "graph/mesh.h"
#include "graph/type.h"

namespace treadle {

struct Workload {
  int64_t trees = 1;           // Rows, or prompts.
  double mean_length = 1;      // Of those.
  double weighted_length = 1;  // The mean, over tokens, of their row's length.
  int64_t longest = 1;
  double target_share = 1;  // Of a row's tokens.

  int64_t completions = 0;  // Of each prompt.
  int64_t completion_length = 0;

  int64_t micro_batch_tokens = 4096;
  bool stays_together = false;  // Whether a prompt's completions do, as a pair's.

  // The most parts that it can be cut into.
  int64_t units() const { return stays_together ? trees : sequences(); }
  int64_t sequences() const { return trees * (completions > 0 ? completions : 1); }
  // As a run's metrics count them: a prompt once for each of its completions.
  double tokens() const { return sequences() * (mean_length + completion_length); }
};

// A forest, as far as its cost goes.
struct ForestSize {
  double tokens = 0;
  double pairs = 0;  // Of a query and a key that it sees.
  double targets = 0;

  ForestSize times(double factor) const {
    return {tokens * factor, pairs * factor, targets * factor};
  }
  // The sizes of a graph's symbols on one of `cp` ranks that share it.
  Sizes sizes(int cp) const;
};

// One replica's. Time goes by the mean, and memory by the fullest.
struct MicroBatches {
  int count = 0;
  ForestSize mean;
  ForestSize fullest;
};

// Throws InputError if there are more than can be simulated.
MicroBatches estimate_micro_batches(const Workload& workload, int replicas, int at_least);

}  // namespace treadle
