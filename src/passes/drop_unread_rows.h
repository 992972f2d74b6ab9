// Takes the rows that the head reads before the work that treats each row alone, and not after it.
//
//   gather(norm(x + mlp(x)), rows)  =>  y = gather(x, rows); norm(y + mlp(y))
//
// So the last layer computes only the queries, keys and values of a prompt. Nodes keep their ops.
#pragma once

#include "graph/graph.h"

namespace treadle {

// For a graph that has been neither sharded nor differentiated, and has no dead nodes.
void drop_unread_rows(Graph& graph);

}  // namespace treadle
