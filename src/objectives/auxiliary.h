// The losses that a model adds to any objective.
#pragma once

#include "compiler/compile.h"

namespace treadle {

inline constexpr const char* kMtpLoss = "mtp_loss";

// The weight of each auxiliary loss that has one, by its name. A training graph gives such a loss's
// sum as the result of that name, and scales its gradient by the input "<name>.scale". It gives
// each router's counts under the name of its bias.
std::map<std::string, double> auxiliary_weights(const ModelDefinition& model);

// Makes `loss` the result "loss", and adds the model's auxiliary losses beside it.
Objective with_losses(Graph graph, const ModelDefinition& model, Value loss);

}  // namespace treadle
