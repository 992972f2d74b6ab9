// The losses that a model adds to any objective: multi-token prediction, the indexer's loss and the
// balance loss.
#pragma once

#include "objectives/loss_parts.h"

namespace treadle {

// Adds those that have a weight as terms, and each router's counts as a result under the name of
// its bias.
void add_auxiliary_losses(LossGraph& loss, const ModelDefinition& model);

// Each is divided by the targets; multi-token prediction by those with two tokens before them.
void count_auxiliary_losses(LossInputs& inputs, const ModelDefinition& model);

}  // namespace treadle
