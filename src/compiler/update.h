// What a rank communicates once a step, around the optimizer.
#pragma once

#include "compiler/partition.h"
#include "passes/hoist_reductions.h"

namespace treadle {

// Each replica updates its share of every parameter. In these graphs a `parameter` node and a
// `store` name flat tensors by their parameter.
struct Update {
  static constexpr int64_t kBucketBytes = int64_t{32} << 20;

  // From gradients to their shares, summed over the replicas. It reads them in the order in which
  // they become complete, so that it can run beside the last backward pass.
  Graph scatter_gradients;
  // From shares to shares. The ranks of these groups have parts of different sizes, so they would
  // not reach a bucket at the same point of the backward pass, and come after it.
  Graph sum_over_tp;
  Graph sum_over_stages;
  // From the weights' shares to the weights.
  Graph gather_weights;
};

Update plan_update(const ModelDefinition& model, const Partition& partition, int rank,
                   const std::vector<DeferredSums>& sums);

}  // namespace treadle
