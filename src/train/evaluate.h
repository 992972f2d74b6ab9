// A loss without its gradient, and without the model's auxiliary losses.
#pragma once

#include "engine/model.h"
#include "objectives/loss.h"
#include "train/tally.h"

namespace treadle {

LossStats evaluate(Model& model, const LossInputs& inputs, const Loss& loss,
                   int64_t micro_batch_tokens = 4096);

}  // namespace treadle
