// Checkpoints whose matrices are FP8, with one scale for each block.
#pragma once

#include "checkpoint/safetensors.h"
#include "models/config.h"

namespace treadle {

// Folds each `<name>_scale_inv` into the FP8 tensor `<name>`, which from then on reads as the fp32
// product and counts as bf16 for export. Blocks at the edges may be partial. Throws InputError,
// naming the tensor, if a scale is missing or has the wrong shape.
void fold_block_scales(TensorFiles& files, const Config& config);

}  // namespace treadle
