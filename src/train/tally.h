// A step's or an evaluation's sums, and the counts that they are divided by.
#pragma once

#include "distributed/rank_placement.h"
#include "objectives/loss_parts.h"
#include "runtime/feed.h"

namespace treadle {

struct LossStats {
  double loss = 0;                        // With its terms, weighted.
  std::map<std::string, double> terms;    // Without their weights.
  std::map<std::string, double> metrics;  // Those that have anything to be a mean of.
  int64_t tokens = 0;                     // In the sequences.
  int64_t target_tokens = 0;
  int64_t computed_tokens = 0;  // Those that went through the model.
};

// Every rank counts all the inputs, and records its own results.
class Tally {
 public:
  void count(const LossInputs& inputs);
  void record(const RankBatch& batch, const TensorMap& results);

  int64_t targets() const { return stats_.target_tokens; }
  // At least 1.
  double divisor(const std::string& name = kLoss) const;
  // Over all ranks, each of which must call this.
  LossStats finish(const RankPlacement& placement,
                   const std::map<std::string, double>& term_weights) const;

 private:
  LossStats stats_;
  std::map<std::string, double> counts_, known_, recorded_;
};

}  // namespace treadle
