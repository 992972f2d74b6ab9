// Checkpoints whose weights are stored with scales: FP8, MXFP4 and bitsandbytes' 4 bits.
#pragma once

#include "checkpoint/safetensors.h"
#include "models/config.h"

namespace treadle {

// Folds each `<name>_scale_inv` into the FP8 tensor `<name>`, which from then on reads as the fp32
// product and counts as bf16 for export. Blocks at the edges may be partial. MXFP4's
// `<name>_blocks` and `<name>_scales` become the bf16 tensor `<name>`. Throws InputError, naming
// the tensor, if a scale is missing or has the wrong shape.
void fold_scales(TensorFiles& files, const Config& config);

}  // namespace treadle
