#include "passes/fuse_linears.h"

#include <algorithm>

#include "ops/fused.h"
#include "ops/sources.h"

namespace treadle {
namespace {

Node joined(const std::vector<const Node*>& linears) {
  Node all{std::make_shared<ops::Linears>(linears.size()),
           {linears[0]->inputs[0]},
           {},
           linears[0]->scope};
  for (size_t input = 1; input < linears[0]->inputs.size(); ++input) {
    for (const Node* node : linears) all.inputs.push_back(node->inputs[input]);
  }
  for (const Node* node : linears) all.outputs.push_back(node->outputs[0]);
  return all;
}

}  // namespace

bool fuse_linears(Stage& stage) {
  Graph& graph = stage.graph;
  const std::vector<Node> nodes = graph.take_nodes();
  std::vector<const Node*> parameters(graph.num_values());
  std::map<std::tuple<int32_t, size_t, int, ptrdiff_t>, std::vector<const Node*>> groups;
  std::vector<const std::vector<const Node*>*> group_of(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = nodes[i];
    if (node.as<ops::Parameter>()) parameters[node.outputs[0].id] = &node;
    const auto* op = node.as<ops::Linear>();
    const auto is_parameter = [&](Value value) { return parameters[value.id] != nullptr; };
    if (!op || op->widens || !std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_parameter))
      continue;
    const ptrdiff_t pass = std::ranges::count_if(stage.ends, [&](size_t end) { return end <= i; });
    auto& group = groups[{node.inputs[0].id, node.inputs.size(), node.scope.layer, pass}];
    group.push_back(&node);
    group_of[i] = &group;
  }

  std::vector<bool> is_placed(nodes.size());
  const auto place = [&](const Node* node) {
    if (!is_placed[node - nodes.data()]) graph.put_back(*node);
    is_placed[node - nodes.data()] = true;
  };
  std::vector<size_t> lengths = {0};  // Of the new list, by those of the old.
  bool changed = false;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!group_of[i] || group_of[i]->size() == 1) {
      place(&nodes[i]);
    } else if (group_of[i]->front() == &nodes[i]) {
      const Node all = joined(*group_of[i]);
      for (Value input : std::span(all.inputs).subspan(1)) place(parameters[input.id]);
      graph.put_back(all);
      changed = true;
    }
    lengths.push_back(graph.nodes().size());
  }
  for (size_t& end : stage.ends) end = lengths.at(end);
  graph.verify();
  return changed;
}

}  // namespace treadle
