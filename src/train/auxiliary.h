// A step's share of what acts beside the main loss: multi-token prediction, the indexer's loss, the
// balance loss and the routers' biases.
#pragma once

#include "engine/model.h"

namespace treadle {

// The step's loss is
//
//   main + mtp_loss_weight * sum / N' + (indexer_loss_weight * sum + balance_loss_weight * sum) / N
//
// for N targets, N' of which have two tokens before them.
class AuxiliaryStep {
 public:
  // Adds to N and N'. All of a step's trees come before its first micro-batch.
  void count(std::span<const Tree> trees);
  // `divisor` is what the trainer divides the step's gradient by.
  void feed(const ModelDefinition& model, RankBatch& batch, double divisor) const;
  // Takes those of the results that are its own.
  void record(const ModelDefinition& model, const TensorMap& results);
  // Adds what the other ranks have recorded.
  void sum_over_ranks(const Model& model);

  // Each loss over its count, without its weight, by name.
  std::map<std::string, double> losses() const;
  double weighted_loss(const ModelDefinition& model) const;
  // Moves each bias by the rate, up for an expert that got fewer tokens than the mean.
  void update_router_biases(const Model& model) const;

 private:
  double count_for(const std::string& loss) const;

  int64_t targets_ = 0;
  int64_t second_targets_ = 0;
  std::map<std::string, double> sums_;
  TensorMap expert_counts_;
};

}  // namespace treadle
