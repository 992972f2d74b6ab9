// The fastest ways to lay a job over a number of ranks.
#pragma once

#include "plan/plan.h"

namespace treadle {

struct Candidate {
  Parallel parallel;
  Recompute recompute = Recompute::none;
  std::optional<Parallel> rollout;
  std::optional<Parallel> reference;
  Plan plan;
};

// Up to `count` that fit, the fastest first, each with a mesh of its own.
//
// Every mesh whose weights and state could fit is ranked, under each schedule, from its layers'
// prices in the uncut graph, with stages cut by those prices. The best are then planned in full.
// The job's `recompute` and `fsdp` stay, unless nothing fits without `full`, or then without FSDP.
// Where roles have ranks of their own, the ranks are divided among them in eighths.
std::vector<Candidate> search_layouts(const Job& job, int ranks, int count);

}  // namespace treadle
