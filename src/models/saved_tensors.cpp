#include "models/saved_tensors.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "models/heads.h"
#include "ops/replace_rows.h"
#include "ops/sources.h"

namespace treadle {
namespace {

const std::string& weight_of(const SavedTensor& saved) { return saved.stored.pieces[0].parameter; }

const StoredTensor& tensor_of(const ModelDefinition& model, const std::string& weight) {
  return *std::ranges::find(model.tensors, weight,
                            [](const StoredTensor& stored) { return stored.pieces[0].parameter; });
}

const SavedTensor* find_rows(const ModelDefinition& model, const std::string& weight) {
  const auto found = std::ranges::find(model.saved, weight, weight_of);
  return found == model.saved.end() || found->rows.empty() ? nullptr : &*found;
}

// Declares its parameters and its checkpoint tensor.
void declare(ModelDefinition& model, const SavedTensor& saved) {
  StoredTensor stored = saved.stored;
  stored.name = "base_model.model." + stored.name;
  for (Piece& piece : stored.pieces) {
    ParameterSpec copy = model.parameter(piece.parameter);
    copy.name = piece.parameter = saved_name(copy.name);
    copy.role = Role::adapter;
    if (!saved.rows.empty()) {
      stored.name = parent_of(stored.name) + ".token_adapter.trainable_tokens_delta";
      stored.shape[0] = std::ssize(saved.rows);
      piece.count = element_count(stored.shape);
      copy = {.name = copy.name, .shape = stored.shape, .role = Role::adapter};
    }
    model.parameters.push_back(std::move(copy));
  }
  model.adapter_tensors.push_back(std::move(stored));
}

}  // namespace

std::vector<SavedTensor> choose_saved(const ModelDefinition& model,
                                      const std::vector<std::string>& modules,
                                      const std::vector<int32_t>& tokens) {
  const std::string& head = head_parameter(model).name;
  std::vector<SavedTensor> saved;
  std::set<std::string> used;
  for (const StoredTensor& stored : model.tensors) {
    const ParameterSpec& parameter = model.parameter(stored.pieces[0].parameter);
    if (parameter.role != Role::trained || parameter.shape.size() > 2) continue;
    bool is_whole = false;
    for (const std::string& target : modules) {
      if (!is_named(parent_of(stored.name), target) &&
          !(target == "lm_head" && parameter.name == head))
        continue;
      used.insert(target);
      is_whole = true;
    }
    if (is_whole) saved.push_back({stored});
  }
  for (const std::string& target : modules) {
    if (used.contains(target)) continue;
    throw InputError(
        "model.lora.modules_to_save has {}, which names no module with a weight of its own, as "
        "{}, lm_head or a norm has",
        target, parent_of(model.embedding));
  }
  for (const std::string& weight : {model.embedding, head}) {
    if (!tokens.empty() && std::ranges::find(saved, weight, weight_of) == saved.end())
      saved.push_back({tensor_of(model, weight), tokens});
  }
  return saved;
}

void add_saved(ModelDefinition& model, std::vector<SavedTensor> saved) {
  model.saved = std::move(saved);
  std::set<std::string> copied;
  for (const SavedTensor& each : model.saved) {
    declare(model, each);
    for (const Piece& piece : each.stored.pieces) copied.insert(piece.parameter);
  }
  Graph& graph = model.graph;
  std::map<int32_t, std::pair<const SavedTensor*, Value>> replaced;  // By the table's value.
  for (Node& node : graph.take_nodes()) {
    graph.scope = node.scope;
    if (const auto* op = node.as<ops::Parameter>(); op && copied.contains(op->key)) {
      const ParameterSpec& own = model.parameter(saved_name(op->key));
      const ops::Parameter copy(own.name, Type(own.dtype, {own.shape.begin(), own.shape.end()}),
                                true, own.shard_spec);
      if (const SavedTensor* rows = find_rows(model, op->key)) {
        replaced[node.outputs[0].id] = {rows, graph.add(copy)};
      } else {
        node.op = std::make_shared<ops::Parameter>(copy);
      }
    }
    for (Value& input : node.inputs) {
      if (!replaced.contains(input.id)) continue;
      const auto& [each, rows] = replaced.at(input.id);
      input = graph.add(ops::ReplaceRows(each->rows), {input, rows});
    }
    graph.put_back(std::move(node));
  }
}

Value add_head(Graph& graph, const ModelDefinition& model) {
  const std::string& head = head_parameter(model).name;
  const SavedTensor* saved = find_rows(model, head);
  if (!saved) return model.head;
  const auto found = std::ranges::find_if(graph.nodes(), [&](const Node& node) {
    return node.as<ops::Parameter>() && node.as<ops::Parameter>()->key == saved_name(head);
  });
  if (found == graph.nodes().end()) return model.head;
  return graph.add(ops::ReplaceRows(saved->rows), {model.head, Value(found->outputs[0])});
}

Graph without_replacing(const ModelDefinition& model) {
  Graph graph = model.graph;
  Values tables(graph.num_values());
  for (Node& node : graph.take_nodes()) {
    for (Value& input : node.inputs) input = tables[input.id] ? tables[input.id] : input;
    if (node.as<ops::ReplaceRows>()) tables[node.outputs[0].id] = node.inputs[0];
    graph.put_back(std::move(node));
  }
  return graph;
}

}  // namespace treadle
