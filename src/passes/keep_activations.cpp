#include "passes/keep_activations.h"

#include <optional>

#include "base/error.h"
#include "ops/attention.h"
#include "ops/head.h"
#include "ops/latent_attention.h"
#include "ops/linear.h"
#include "ops/recurrent.h"
#include "ops/sources.h"
#include "passes/drop_unread_rows.h"
#include "passes/remove_dead_nodes.h"

namespace treadle {
namespace {

// The rows of the table for such a value, if it has one for each token or for each row of the head.
std::optional<Dim> table_rows(const Type& type) {
  if (type.rank() != 2) return std::nullopt;
  if (type.dim(0) == Dim::symbol(symbols::kTokens)) return Dim::symbol(kept::kTokens);
  if (type.dim(0) == Dim::symbol(symbols::kRows)) return Dim::symbol(kept::kRows);
  return std::nullopt;
}

bool is_worth_keeping(const Graph& graph, const Node& node) {
  const bool is_dear = node.as<ops::Linear>() || node.as<ops::Attention>() ||
                       node.as<ops::LatentAttention>() || node.as<ops::DeltaRule>();
  return is_dear && node.scope.layer != Scope::kHead &&
         std::ranges::all_of(graph.types(node.outputs),
                             [](const Type& type) { return table_rows(type).has_value(); });
}

struct KeptInputs {
  KeptInputs(Graph& graph, const KeptNodes& kept) {
    const auto list = [&](const char* name, const char* symbol) {
      return graph.add(ops::Input(name, Type(DType::i32, {Dim::symbol(symbol)})));
    };
    graph.scope = {};
    slots = list(kept::kSlots, symbols::kTokens);
    row_slots = list(kept::kRowSlots, symbols::kRows);
    for (const auto& [name, type] : kept.tables)
      tables.push_back(graph.add(ops::Input(name, type)));
  }

  Value slots_for(const Type& table) const {
    return table.dim(0) == Dim::symbol(kept::kRows) ? row_slots : slots;
  }

  Value slots, row_slots;
  Values tables;
};

}  // namespace

KeptNodes find_kept_nodes(Graph sampling) {
  KeptNodes kept;
  const auto add_table = [&](const Type& type) {
    kept.tables.push_back(
        {fmt::format("kept.{}", kept.tables.size()), type.with_dim(0, table_rows(type).value())});
  };
  remove_dead_nodes(sampling);
  drop_unread_rows(sampling);
  std::map<const Op*, int> uses;
  for (const Node& node : sampling.nodes()) ++uses[node.op.get()];
  for (const Node& node : sampling.nodes()) {
    if (node.as<ops::Sample>()) add_table(sampling.type(node.inputs[0]));
    if (uses[node.op.get()] > 1 || !is_worth_keeping(sampling, node)) continue;
    kept.first_tables[node.op.get()] = kept.tables.size();
    for (const Type& type : sampling.types(node.outputs)) add_table(type);
  }
  return kept;
}

void write_kept(Graph& graph, const KeptNodes& kept) {
  const std::vector<Node> nodes = graph.take_nodes();
  const KeptInputs in(graph, kept);
  size_t written = 0;
  const auto write = [&](size_t table, Value value) {
    graph.add(ops::CacheWrite(), {in.tables[table], value, in.slots_for(kept.tables[table].type)});
    ++written;
  };
  for (const Node& node : nodes) {
    graph.put_back(node);
    graph.scope = node.scope;
    if (node.as<ops::Sample>()) write(in.tables.size() - 1, node.inputs[0]);
    const auto found = kept.first_tables.find(node.op.get());
    if (found == kept.first_tables.end()) continue;
    for (size_t i = 0; i < node.outputs.size(); ++i) write(found->second + i, node.outputs[i]);
  }
  if (written != kept.tables.size()) {
    throw GraphError("sampling fills {} of {} tables of activations", written, kept.tables.size());
  }
  graph.verify();
}

void read_kept(Graph& graph, const KeptNodes& kept) {
  std::vector<Node> nodes = graph.take_nodes();
  const KeptInputs in(graph, kept);
  for (Node& node : nodes) {
    if (node.as<ops::LogProbHead>() || node.as<ops::LogProbHeadGrad>()) {
      node.inputs.insert(node.inputs.end(), {in.tables.back(), in.row_slots});
    }
    const auto found = kept.first_tables.find(node.op.get());
    // A loss may read rows that sampling has dropped.
    if (found == kept.first_tables.end() || node.scope.phase != Phase::forward ||
        table_rows(graph.type(node.outputs[0])) != kept.tables[found->second].type.dim(0)) {
      graph.put_back(std::move(node));
      continue;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      graph.put_back({std::make_shared<ops::Gather>(graph.type(node.outputs[i]).dtype()),
                      {in.tables[found->second + i], in.slots_for(kept.tables[found->second].type)},
                      {node.outputs[i]},
                      node.scope});
    }
  }
  graph.verify();
}

}  // namespace treadle
