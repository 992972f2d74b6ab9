// A model's arithmetic by its ops' own rules, for balancing stages and micro-batches.
#pragma once

#include "batch/packer.h"
#include "models/definition.h"
#include "schedule/stages.h"

namespace treadle {

// Of the forward pass over one sequence, of whose tokens `target_share` go through the head.
StageCosts estimate_stage_costs(const ModelDefinition& model, int64_t length, double target_share);
// Exact at `length`; sparse attention makes a pair cheaper beyond it.
TokenCosts estimate_token_costs(const ModelDefinition& model, int64_t length);

}  // namespace treadle
