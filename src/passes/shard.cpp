#include "passes/shard.h"

#include "ops/collectives.h"
#include "passes/replacements.h"

namespace treadle {

Graph shard(const Graph& model, const Mesh& mesh, int rank, bool splits_context) {
  Sharder sharder(model, mesh, rank, splits_context);
  for (const Node& node : model.nodes()) {
    sharder.graph.scope = node.scope;
    node.op->shard(sharder, node);
  }
  sharder.graph.scope = {};
  for (const auto& [name, value] : model.results()) {
    sharder.graph.results()[name] = sharder.whole(value);
  }
  sharder.graph.verify();
  return std::move(sharder.graph);
}

void remove_vary_marks(Graph& graph) {
  Replacements replacements(graph);
  for (Node& node : graph.take_nodes()) {
    replacements.apply_to_inputs(node);
    if (node.as<ops::Vary>()) {
      replacements.add(node.outputs[0], node.inputs[0]);
    } else {
      graph.put_back(std::move(node));
    }
  }
  replacements.apply_to_results(graph);
}

}  // namespace treadle
