// What Gemma 3 and 4 share.
#pragma once

#include "models/decoder.h"

namespace treadle {

DecoderDefaults gemma_defaults(int64_t vocab_size, int64_t num_layers);

// Embedded tokens times the root of `width`, which is rounded as the weights are.
Value scale_embedding(ModelBuilder& b, Value embedded, int64_t width);

// A layer with a norm before and after each block. `mlp` gets the layer's name and, without the
// norm before it, the residual stream.
Block sandwich_layer(Decoder& decoder, const Block& attention, const Block& mlp);

}  // namespace treadle
