// Cross-entropy, as a graph.
#pragma once

#include "compiler/compile.h"

namespace treadle {

// Takes the per-target input "weights". Gives the results "loss", a sum, and "logprobs".
Objective sft_objective(const ModelDefinition& model);

}  // namespace treadle
