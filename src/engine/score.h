// Log-probabilities of given tokens.
#pragma once

#include "batch/packer.h"
#include "batch/rows.h"
#include "engine/model.h"

namespace treadle {

struct ScoreOptions {
  double temperature = 1;
  int64_t micro_batch_tokens = 4096;
  bool with_adapters = true;  // Without them, a LoRA model is its own reference.
};

// By tree, branch and label; a masked label gets 0.
using TreeLogProbs = std::vector<std::vector<std::vector<float>>>;

TreeLogProbs score(Model& model, std::span<const Tree> trees, const ScoreOptions& options = {});

struct Evaluation {
  double loss_sum = 0;
  int64_t targets = 0;
};

// The cross-entropy of the examples' targets.
Evaluation evaluate(Model& model, std::span<const Example> examples,
                    int64_t micro_batch_tokens = 4096);

// One tree for each, pointing into it. They throw InputError on a row that the model cannot take.
std::vector<Tree> as_trees(const Model& model, std::span<const Example> examples);
std::vector<Tree> as_trees(const Model& model, std::span<const Group> groups);

int64_t count_targets(std::span<const Tree> trees);

}  // namespace treadle
