// Rows for tokens that a checkpoint was not made with.
#pragma once

#include "checkpoint/safetensors.h"

namespace treadle {

// Each token's id, with the ids that spelt it before.
using NewRows = std::vector<std::pair<int32_t, std::vector<int32_t>>>;

// Makes the embedding and the head of `files` read with `vocab_size` rows, of which a new token's
// is the mean of those that spelt it. Any other that the files lack is zero.
void add_new_rows(TensorFiles& files, const NewRows& rows, int64_t vocab_size);

}  // namespace treadle
