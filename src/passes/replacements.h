#pragma once

#include "graph/graph.h"

namespace treadle {

// Values that a pass has put others in the place of. It tells the later readers as it meets them.
class Replacements {
 public:
  explicit Replacements(const Graph& graph) : others_(graph.num_values()) {}

  void add(Value old, Value other) { others_[old.id] = other; }
  void apply_to_inputs(Node& node) const {
    for (Value& input : node.inputs) apply(input);
  }
  void apply_to_results(Graph& graph) const {
    for (auto& [name, value] : graph.results()) apply(value);
  }

 private:
  void apply(Value& value) const {
    if (others_[value.id]) value = others_[value.id];
  }

  Values others_;
};

}  // namespace treadle
