#include "passes/keep_no_logits.h"

#include <algorithm>

#include "ops/head.h"

namespace treadle {

void keep_no_logits(Graph& graph) {
  Values renamed(graph.num_values());
  const auto rename = [&](Value& value) {
    if (renamed[value.id]) value = renamed[value.id];
  };
  for (Node& node : graph.take_nodes()) {
    std::ranges::for_each(node.inputs, rename);
    const auto* head = node.as<ops::LogProbHead>();
    if (!head || graph.type(node.inputs[0]).dtype() == DType::bf16) {
      graph.put_back(std::move(node));
      continue;
    }
    ops::LogProbHead own = *head;
    own.kept_elements = 0;
    graph.scope = node.scope;
    const Values outputs = graph.add_all(own, node.inputs);
    for (size_t i = 0; i < outputs.size(); ++i) renamed[node.outputs[i].id] = outputs[i];
  }
  for (auto& [name, value] : graph.results()) rename(value);
  graph.scope = {};
  graph.verify();
}

}  // namespace treadle
