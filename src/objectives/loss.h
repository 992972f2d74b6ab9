// Every loss that the trainer takes.
#pragma once

#include <variant>

#include "compiler/compile.h"
#include "objectives/distill.h"
#include "objectives/dpo.h"
#include "objectives/grpo.h"
#include "objectives/sft.h"

namespace treadle {

using Loss = std::variant<SftLoss, CustomLoss, GrpoLoss, DpoLoss, DistillLoss>;

LossGraph loss_graph(const ModelDefinition& model, const Loss& loss);
// The same with the model's auxiliary losses among its terms.
LossGraph training_graph(const ModelDefinition& model, const Loss& loss);
Objective objective_of(LossGraph loss);

}  // namespace treadle
