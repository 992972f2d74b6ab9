#pragma once

#include "graph/graph.h"
#include "schedule/stages.h"

namespace treadle {

// An input that a decoding graph reads and writes in place, batch after batch. The symbol of its
// rows says which pool of slots it has: that of all keys, of a window's, or of recurrent states.
struct CacheInput {
  std::string name;
  Type type;

  std::string pool() const { return type.dim(0).str(); }
  double slot_bytes() const { return 1.0 * type.width() * dtype_bytes(type.dtype()); }
};

// Turns a forward graph into one that decodes.
//
//   k = keys(x)          =>   k = cache_write(input{cache.0}, x, input{cache_slots})
//   y = delta_rule(...)  =>   y = delta_rule(..., input{cache.1}, input{states_from},
//   input{states_to})
//
// Nothing else changes, which is why decoding and training compute the same numbers. Layers that
// read the same keys share a cache, if they are in one stage of `layout`.
void use_kv_cache(Graph& graph, const StageLayout& layout = {});

// The caches that such a graph, or a stage of it, needs.
std::vector<CacheInput> caches_of(const Graph& graph);

}  // namespace treadle
