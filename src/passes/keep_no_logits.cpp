#include "passes/keep_no_logits.h"

#include "ops/head.h"
#include "passes/replacements.h"

namespace treadle {

void keep_no_logits(Graph& graph) {
  Replacements replacements(graph);
  for (Node& node : graph.take_nodes()) {
    replacements.apply_to_inputs(node);
    const auto* head = node.as<ops::LogProbHead>();
    if (!head || graph.type(node.inputs[0]).dtype() == DType::bf16) {
      graph.put_back(std::move(node));
      continue;
    }
    ops::LogProbHead own = *head;
    own.kept_elements = 0;
    graph.scope = node.scope;
    const Values outputs = graph.add_all(own, node.inputs);
    for (size_t i = 0; i < outputs.size(); ++i) replacements.add(node.outputs[i], outputs[i]);
  }
  replacements.apply_to_results(graph);
  graph.scope = {};
  graph.verify();
}

}  // namespace treadle
