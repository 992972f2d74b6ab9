#pragma once

#include "graph/mesh.h"
#include "passes/split_stages.h"

namespace treadle {

// A parameter of which each member of `replicas` holds `length` elements, flat.
struct SharedOut {
  SharedGroups replicas;
  int64_t length = 0;
};
using SharedOutWeights = std::map<std::string, SharedOut, std::less<>>;

// FSDP: makes a stage work from its shares of these parameters, and add to those of their
// gradients.
//
//   w = parameter{w}                    g = all_gather(parameter{w})
//   y = linear(x, w)             =>     y = linear(x, view(g))
//   accumulate_grad{w}(dw)              accumulate_grad{w}(reduce_scatter(view(dw)))
//
// Each pass gathers a layer's weights as the layer before it begins, and the executor frees them
// after their last use there. A gradient's sum is awaited a few gradients later. Run it after
// hoist_reductions, whose sum over the replicas this replaces.
void gather_weights(Stage& stage, const SharedOutWeights& weights);

}  // namespace treadle
