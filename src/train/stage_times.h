// When each stage of a pipeline worked and waited, during one optimizer step.
#pragma once

#include "runtime/runner.h"

namespace treadle {

struct PipelineTimes {
  std::vector<PassSpan> spans;  // On the clock of the pipeline's first rank.
  // Of the ranks' time, from each run's first pass to its last.
  std::optional<double> idle_share;
};

class StageTimes {
 public:
  // Takes one run of the schedule. Its micro-batches are numbered after the earlier ones.
  void add(std::span<const PassSpan> spans, int micro_batches);
  // Those of this rank's whole pipeline; nothing if that has one rank.
  PipelineTimes gather(const RankPlacement& placement) const;

 private:
  std::vector<double> rows_;
  int runs_ = 0;
  int micro_batches_ = 0;
};

}  // namespace treadle
