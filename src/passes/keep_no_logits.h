#pragma once

#include "graph/graph.h"

namespace treadle {

// Has the head's backward pass compute all of its logits again. With bf16 activations they stay:
// a GPU's largest jobs would lose more time than they gain room. Run it before sharding.
void keep_no_logits(Graph& graph);

}  // namespace treadle
