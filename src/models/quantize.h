// Frozen weights in 4 bits, as an edit of a model's graph.
#pragma once

#include "models/definition.h"

namespace treadle {

// The packed dtypes in which a checkpoint holds some parameters, by their names.
using StoredFormats = std::map<std::string, DType>;

// As far as the config tells, for when the files are not at hand.
StoredFormats stated_formats(const ModelDefinition& model);

// Freezes and packs the weights that `options.quantize` names. Run it after add_adapters.
//
//   y = linear(x, w: f32)   =>   y = linear(x, w: nf4)   or   y = linear(x, unpack(w: nf4))
//
// Embeddings, the head and routers keep their dtype, unless a router is stored packed.
void pack_weights(ModelDefinition& model, const ModelOptions& options, const StoredFormats& stored);

}  // namespace treadle
