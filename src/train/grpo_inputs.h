// From sampled groups to the inputs of GRPO's graph.
#pragma once

#include "batch/rows.h"
#include "objectives/grpo.h"
#include "passes/replay_routing.h"
#include "runtime/feed.h"

namespace treadle {

// Throws InputError unless each completion has the lists that the loss needs, and each group's
// routing, if it has any, fits it and the routers.
void check_groups(std::span<const Group> groups, const GrpoLoss& loss, const Routers& routers);

// The batch's origins number `groups`.
void feed_policy_loss(RankBatch& batch, std::span<const Group> groups, const GrpoLoss& loss);
// Tokens that the sampler did not route get -1.
void feed_routing(RankBatch& batch, std::span<const Group> groups, const Routers& routers);

}  // namespace treadle
