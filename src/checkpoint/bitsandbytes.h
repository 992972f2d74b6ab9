// Checkpoints that bitsandbytes has quantised to 4 bits.
#pragma once

#include "checkpoint/safetensors.h"
#include "models/config.h"

namespace treadle {

// Folds `<name>.absmax` and the rest of each `<name>.quant_state.*` into the codes `<name>`, which
// from then on read as fp32 values, and count for export as the dtype that they were made from.
// Those in nf4 can also be read packed. Throws InputError, naming the tensor, if the parts do not
// fit.
void fold_bitsandbytes(TensorFiles& files, const Config& config);

}  // namespace treadle
