#include "passes/keep_activations.h"

#include "base/error.h"
#include "ops/attention.h"
#include "ops/head.h"
#include "ops/latent_attention.h"
#include "ops/linear.h"
#include "ops/recurrent.h"
#include "ops/sources.h"
#include "passes/remove_dead_nodes.h"

namespace treadle {
namespace {

bool is_worth_keeping(const Graph& graph, const Node& node) {
  const bool is_dear = node.as<ops::Linear>() || node.as<ops::Attention>() ||
                       node.as<ops::LatentAttention>() || node.as<ops::DeltaRule>();
  return is_dear && std::ranges::all_of(graph.types(node.outputs), [](const Type& type) {
           return type.rank() == 2 && type.dim(0) == Dim::symbol(symbols::kTokens);
         });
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

  Value slots, row_slots;
  Values tables;
};

}  // namespace

KeptNodes find_kept_nodes(Graph model, Value hidden, Value head) {
  KeptNodes kept;
  const auto add_table = [&](const Type& type, const char* rows) {
    kept.tables.push_back(
        {fmt::format("kept.{}", kept.tables.size()), type.with_dim(0, Dim::symbol(rows))});
  };
  model.results() = {{"hidden", hidden}};
  remove_dead_nodes(model);
  std::map<const Op*, int> uses;
  for (const Node& node : model.nodes()) ++uses[node.op.get()];
  for (const Node& node : model.nodes()) {
    if (uses[node.op.get()] > 1 || !is_worth_keeping(model, node)) continue;
    kept.first_tables[node.op.get()] = kept.tables.size();
    for (const Type& type : model.types(node.outputs)) add_table(type, kept::kTokens);
  }
  add_table(model.type(hidden).with_dim(1, model.type(head).dim(0)), kept::kRows);
  return kept;
}

void write_kept(Graph& graph, const KeptNodes& kept) {
  const std::vector<Node> nodes = graph.take_nodes();
  const KeptInputs in(graph, kept);
  size_t written = 0;
  const auto write = [&](size_t table, Value value, Value slots) {
    graph.add(ops::CacheWrite(), {in.tables[table], value, slots});
    ++written;
  };
  for (const Node& node : nodes) {
    graph.put_back(node);
    graph.scope = node.scope;
    if (node.as<ops::Sample>()) write(in.tables.size() - 1, node.inputs[0], in.row_slots);
    const auto found = kept.first_tables.find(node.op.get());
    if (found == kept.first_tables.end()) continue;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      write(found->second + i, node.outputs[i], in.slots);
    }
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
    if (found == kept.first_tables.end() || node.scope.phase != Phase::forward) {
      graph.put_back(std::move(node));
      continue;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      graph.put_back({std::make_shared<ops::Gather>(graph.type(node.outputs[i]).dtype()),
                      {in.tables[found->second + i], in.slots},
                      {node.outputs[i]},
                      node.scope});
    }
  }
  graph.verify();
}

}  // namespace treadle
