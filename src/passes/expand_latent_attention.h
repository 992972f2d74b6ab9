#pragma once

#include "graph/graph.h"

namespace treadle {

// Gives each head of dense latent attention keys and values of its own, which flash attention can
// take. With many queries that is a third of the arithmetic, but it rounds otherwise than decoding.
//
//   q = concat(head_linear(a, up), r)          k, v = split(linear(the latent part of kv, up))
//   y = latent_attention(q, kv)           =>   k = concat(k, repeat_heads(the rest of kv))
//   head_linear(y, up)                         attention(concat(a, r), k, v)
//
// Run it before differentiating. It leaves dead nodes. Returns whether the graph changed.
bool expand_latent_attention(Graph& graph);

}  // namespace treadle
