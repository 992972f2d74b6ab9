// Forward passes over given tokens.
#pragma once

#include "engine/model.h"

namespace treadle {

struct ScoreOptions {
  double temperature = 1;
  int64_t micro_batch_tokens = 4096;
  bool with_adapters = true;  // Without them, a LoRA model is its own reference.
};

// By sequence, the numbers of each of its targets in turn.
using TargetValues = std::vector<std::vector<float>>;

// Each target's log-probability.
TargetValues score(Model& model, std::span<const Sequence> sequences,
                   const ScoreOptions& options = {});
// The hidden state from which each target is predicted.
TargetValues hidden_states(Model& model, std::span<const Sequence> sequences,
                           int64_t micro_batch_tokens);

// Runs a graph without gradients. `take` gets a micro-batch's results on one rank of each tp group.
void run_forward(Model& model, Graph graph, std::span<const RankBatch> batches,
                 const std::function<void(const RankBatch&, const TensorMap&)>& take);

}  // namespace treadle
