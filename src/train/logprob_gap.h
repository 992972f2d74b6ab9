// How far the trainer's log-probabilities lie from the sampler's, under the same weights.
#pragma once

#include "batch/sequence.h"
#include "distributed/rank_placement.h"

namespace treadle {

class LogProbGap {
 public:
  struct Summary {
    double max = 0, mean = 0;
  };

  // `logprob` is the trainer's, for that one of the sequence's targets.
  void record(const Sequence& sequence, int64_t target, float logprob);
  // Over all ranks, each of which must call this. Nothing if none has recorded any.
  std::optional<Summary> finish(const RankPlacement& placement) const;

 private:
  double sum_ = 0, count_ = 0, largest_ = 0;
};

}  // namespace treadle
