// From sequences to the inputs of a loss's graph.
#pragma once

#include "objectives/loss_parts.h"
#include "passes/replay_routing.h"
#include "runtime/feed.h"

namespace treadle {

// The inputs that a graph takes for each target. A batch's origins must number `sequences`.
class TargetInputs {
 public:
  explicit TargetInputs(const Graph& graph);

  void feed(RankBatch& batch, std::span<const Sequence> sequences) const;

 private:
  std::map<std::string, Type> types_;
};

// Throws InputError unless each recorded routing fits its tokens and the routers.
void check_routing(std::span<const Sequence> sequences, const Routers& routers);
// Tokens that the sampler did not route get -1.
void feed_routing(RankBatch& batch, std::span<const Sequence> sequences, const Routers& routers);

// What the auxiliary losses take, of a batch under Coverage::whole.
void feed_auxiliary(RankBatch& batch);

}  // namespace treadle
