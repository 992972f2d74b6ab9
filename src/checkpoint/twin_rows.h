// Finds the tokens that a frozen head cannot tell from others.
#pragma once

#include "checkpoint/model_source.h"

namespace treadle {

// For each of `tokens`, how many other rows of the folder's head are all but the same as its own.
// Tokens that pre-training never met are like that. Whatever the hidden state, such a token gets no
// more of the probability than each of its twins.
std::vector<int64_t> count_twin_rows(const Path& folder, const Config& config,
                                     std::span<const int32_t> tokens);

}  // namespace treadle
