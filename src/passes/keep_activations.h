// Lets training read what sampling has just computed, in place of its own forward pass.
//
//   sampling   y = linear(x, w)  =>  y = linear(x, w); cache_write(kept.0, y, kept_slots)
//   training   y = linear(x, w)  =>  y = gather(kept.0, kept_slots)
//
// The outputs of products, attention and the delta rule are kept, a row for each token, and the
// logits, a row for each token that was drawn from. All else is cheap to compute again. This is
// right only where a row gets the same bits in any batch. Both passes run on a sharded graph.
#pragma once

#include "graph/graph.h"

namespace treadle {

namespace kept {

// Symbols: the rows of the tables.
inline constexpr const char* kTokens = "kept_tokens";
inline constexpr const char* kRows = "kept_rows";
// Inputs: where each token lies in the tables, and each row of the head in that of the logits.
inline constexpr const char* kSlots = "kept_slots";
inline constexpr const char* kRowSlots = "kept_row_slots";

}  // namespace kept

// Nodes are known by their op, which all graphs made from one model's share. So a node whose op is
// replaced in sharding cannot be kept.
struct KeptNodes {
  struct Table {
    std::string name;  // Of its input.
    Type type;
  };

  std::map<const Op*, size_t> first_tables;  // A node has one for each output.
  std::vector<Table> tables;                 // The logits' is the last.
};

KeptNodes find_kept_nodes(Graph sampling);

// For a graph that samples.
void write_kept(Graph& graph, const KeptNodes& kept);
// For one that has been differentiated. Run recompute and remove_dead_nodes afterwards: the first
// moves the reads to where the backward pass needs them, and the second drops the forward pass.
void read_kept(Graph& graph, const KeptNodes& kept);

}  // namespace treadle
