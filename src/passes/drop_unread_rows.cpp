#include "passes/drop_unread_rows.h"

#include <algorithm>

#include "batch/symbols.h"
#include "ops/movement.h"
#include "ops/sources.h"
#include "passes/remove_dead_nodes.h"
#include "passes/replacements.h"

namespace treadle {
namespace {

bool has_token_rows(const Type& type) {
  return type.rank() == 2 && type.dim(0) == Dim::symbol(symbols::kTokens);
}

enum class Role { other, gathers_rows, follows_gather };

std::vector<Role> find_roles(const Graph& graph) {
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<bool> lists_rows(graph.num_values()), is_read_whole(graph.num_values());
  for (const Node& node : nodes) {
    const auto* input = node.as<ops::Input>();
    if (input && input->key == inputs::kRows) lists_rows[node.outputs[0].id] = true;
  }
  for (const auto& [name, value] : graph.results()) is_read_whole[value.id] = true;
  const auto needs_few_rows = [&](Value value) {
    return has_token_rows(graph.type(value)) && !is_read_whole[value.id];
  };
  std::vector<Role> roles(nodes.size(), Role::other);
  for (size_t i = nodes.size(); i-- > 0;) {
    const Node& node = nodes[i];
    const auto* gather = node.as<ops::Gather>();
    if (gather && lists_rows[node.inputs[1].id] &&
        gather->dtype == graph.type(node.inputs[0]).dtype()) {
      roles[i] = Role::gathers_rows;
    } else if (node.op->is_row_wise() && std::ranges::all_of(node.outputs, needs_few_rows)) {
      roles[i] = Role::follows_gather;
    } else {
      for (Value input : node.inputs) is_read_whole[input.id] = true;
    }
  }
  return roles;
}

}  // namespace

void drop_unread_rows(Graph& graph) {
  const std::vector<Role> roles = find_roles(graph);
  if (std::ranges::count(roles, Role::follows_gather) == 0) return;
  std::vector<Node> nodes = graph.take_nodes();
  graph.scope = {};
  const Value rows =
      graph.add(ops::Input(inputs::kRows, Type(DType::i32, {Dim::symbol(symbols::kRows)})));
  Values few(graph.num_values());
  Replacements replacements(graph);
  const auto rows_of = [&](Value value) {
    if (!few[value.id])
      few[value.id] = graph.add(ops::Gather(graph.type(value).dtype()), {value, rows});
    return few[value.id];
  };
  for (size_t i = 0; i < nodes.size(); ++i) {
    Node& node = nodes[i];
    graph.scope = node.scope;
    if (roles[i] == Role::gathers_rows) {
      replacements.add(node.outputs[0], rows_of(node.inputs[0]));
    } else if (roles[i] == Role::follows_gather) {
      for (Value& input : node.inputs) {
        if (has_token_rows(graph.type(input))) input = rows_of(input);
      }
      const Values outputs = graph.append(node.op, node.inputs);
      for (size_t j = 0; j < outputs.size(); ++j) few[node.outputs[j].id] = outputs[j];
    } else {
      replacements.apply_to_inputs(node);
      graph.put_back(std::move(node));
    }
  }
  replacements.apply_to_results(graph);
  graph.scope = {};
  remove_dead_nodes(graph);
  graph.verify();
}

}  // namespace treadle
