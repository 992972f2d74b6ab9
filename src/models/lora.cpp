#include "models/lora.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "base/settings.h"
#include "ops/elementwise.h"
#include "ops/experts.h"
#include "ops/linear.h"
#include "ops/low_rank.h"
#include "ops/sources.h"

namespace treadle {
namespace {

constexpr int64_t kMaxRank = 65536;

bool is_target(const Module& module, const std::string& target) {
  if (target == "all-linear") return module.trainable && module.kind != ModuleKind::router;
  if (is_named(module.name, target)) return true;
  if (module.kind != ModuleKind::experts) return false;
  // The experts' gate and up matrices are one tensor, which either name reaches.
  const std::string experts = parent_of(module.name);
  return is_named(experts, target) ||
         (module.name.ends_with("gate_up_proj") &&
          (is_named(experts + ".gate_proj", target) || is_named(experts + ".up_proj", target)));
}

// An adapter's factors for one weight.
struct Factors {
  Value a, b;
  double scale = 1;
};

// Declares the adapter's parameters and checkpoint tensors.
void declare(ModelDefinition& model, const Adapter& adapter, bool inner,
             std::map<std::string, Factors>& factors) {
  const Module& module = adapter.module;
  const ShardSpec shard_spec = model.parameter(module.weights[0]).shard_spec;
  const auto add_parameter = [&](const std::string& name, const Shape& shape, double stddev,
                                 const ShardSpec& own) {
    model.parameters.push_back({name, shape, DType::f32, {.stddev = stddev}, Role::adapter, own});
    return model.graph.add(
        ops::Parameter(name, Type(DType::f32, {shape.begin(), shape.end()}), true, own));
  };
  const Shape shape = model.parameter(module.weights[0]).shape;  // [experts,] out, in
  const int64_t experts = shape.size() == 3 ? shape[0] : 1;
  const int64_t in = shape.back(), rank = adapter.rank;
  const auto per_expert = [&](int64_t rows, int64_t columns) {
    return shape.size() == 3 ? Shape{experts, rows, columns} : Shape{rows, columns};
  };

  // The variance is that of peft's uniform start.
  const std::string a_name = lora_a_name(module.name), prefix = peft_prefix(module, inner);
  const Value a = add_parameter(a_name, per_expert(rank, in), 1 / std::sqrt(3.0 * in),
                                shard_spec.only(ShardSpec::Side::inputs));
  StoredTensor stored_b{prefix + "lora_B.weight", {model.outputs_of(module), rank * experts}};
  stored_b.transposed_rows =
      shape.size() == 3 ? experts : 0;  // peft's order is [out, rank, expert].
  for (const std::string& weight : module.weights) {
    const int64_t out = model.parameter(weight).shape[shape.size() - 2];
    const ShardSpec own = model.parameter(weight).shard_spec.only(ShardSpec::Side::outputs);
    factors[weight] = {a, add_parameter(lora_b_name(weight), per_expert(out, rank), 0, own),
                       adapter.scale()};
    stored_b.pieces.push_back({lora_b_name(weight), 0, experts * out * rank});
  }
  model.adapter_tensors.push_back(
      {prefix + "lora_A.weight", {experts * rank, in}, {{a_name, 0, experts * rank * in}}});
  model.adapter_tensors.push_back(std::move(stored_b));
}

// Makes `node`, whose second input has an adapter, compute the adapted result.
void adapt(Graph& graph, Node& node, const Factors& factors) {
  graph.scope = node.scope;
  if (!node.as<ops::Linear>() && !node.as<ops::GroupedLinear>()) {
    node.inputs[1] =
        graph.add(ops::AddLowRank(factors.scale), {node.inputs[1], factors.a, factors.b});
    return;
  }
  const auto product = [&](Value x, Value w) {
    Values inputs = {x, w};
    if (node.as<ops::GroupedLinear>()) inputs.push_back(node.inputs[2]);
    return graph.append(node.op, inputs)[0];
  };
  const Value base = graph.append(node.op, node.inputs)[0];
  const Value narrow = graph.add(ops::Scale(factors.scale), {product(node.inputs[0], factors.a)});
  node.inputs = {base, product(narrow, factors.b)};
  node.op = std::make_shared<ops::Add>();
}

}  // namespace

std::string peft_prefix(const Module& module, bool inner) {
  const std::string path =
      module.kind == ModuleKind::experts ? parent_of(module.name) : module.name;
  return "base_model.model." + path + (inner ? ".base_layer." : ".");
}

std::vector<Adapter> choose_adapters(const ModelDefinition& model, const LoraOptions& options) {
  const double alpha = options.alpha.value_or(2.0 * options.rank);
  require_setting(options.rank >= 1 && options.rank <= kMaxRank, "model.lora.rank", options.rank,
                  fmt::format("from 1 to {}", kMaxRank));
  require_positive("model.lora.alpha", alpha);
  const std::vector<std::string> targets =
      options.targets.empty() ? std::vector<std::string>{"all-linear"} : options.targets;

  std::vector<Adapter> adapters;
  std::set<std::string> used, endings;
  for (const Module& module : model.modules) {
    endings.insert(module.name.substr(module.name.rfind('.') + 1));
    const size_t before = adapters.size();
    const bool is_saved = std::ranges::any_of(options.modules_to_save, [&](const auto& name) {
      return module.kind != ModuleKind::experts && is_named(module.name, name);
    });
    for (const std::string& target : targets) {
      if (!is_target(module, target)) continue;
      if (!module.trainable) {
        throw InputError(
            "model.lora.targets reaches {}, which only model.indexer_loss_weight trains",
            module.name);
      }
      used.insert(target);
      if (adapters.size() == before && !is_saved) adapters.push_back({module, options.rank, alpha});
    }
  }
  for (const std::string& target : targets) {
    if (used.contains(target)) continue;
    std::string known;
    for (const std::string& ending : endings) known += ending + ", ";
    throw InputError(
        "model.lora.targets has {}, which names no module that can take an adapter; "
        "use {}or all-linear",
        target, known);
  }
  if (adapters.empty())
    throw InputError("model.lora.modules_to_save leaves none of the targets to take an adapter");
  return adapters;
}

void add_adapters(ModelDefinition& model, std::vector<Adapter> adapters,
                  std::vector<SavedTensor> saved) {
  Graph& graph = model.graph;
  model.base_graph = graph;
  for (ParameterSpec& parameter : model.parameters) {
    if (parameter.role == Role::trained) parameter.role = Role::frozen;
  }
  if (!model.expert_counts.empty()) {
    model.expert_counts.clear();
    model.training_notes.emplace_back(
        "the router bias stays frozen under LoRA, since an adapter cannot hold it: "
        "model.router_bias_rate counts as 0");
  }
  const auto is_on_indexer = [](const Adapter& adapter) {
    return adapter.module.name.find(".indexer.") != std::string::npos;
  };
  if (!model.indexer_losses.empty() && std::ranges::none_of(adapters, is_on_indexer)) {
    model.training_notes.emplace_back(
        "no adapter lies on an indexer, so model.indexer_loss_weight trains nothing: "
        "its loss is only reported");
  }

  std::vector<Node> nodes = graph.take_nodes();
  graph.scope = {};
  std::map<std::string, Factors> factors;
  for (size_t i = 0; i < adapters.size(); ++i) {
    const auto prefix = [&](size_t which) { return peft_prefix(adapters[which].module, false); };
    declare(model, adapters[i], i + 1 < adapters.size() && prefix(i) == prefix(i + 1), factors);
  }

  std::map<int32_t, Factors> by_value;
  for (Node& node : nodes) {
    if (const auto* parameter = node.as<ops::Parameter>()) {
      if (factors.contains(parameter->key)) by_value[node.outputs[0].id] = factors[parameter->key];
      node.op = std::make_shared<ops::Parameter>(parameter->key, parameter->type, false,
                                                 parameter->shard_spec);
    } else if (node.inputs.size() > 1 && by_value.contains(node.inputs[1].id)) {
      adapt(graph, node, by_value[node.inputs[1].id]);
    }
    graph.put_back(std::move(node));
  }
  add_saved(model, std::move(saved));
  graph.scope = {};
  graph.verify();
  model.adapters = std::move(adapters);
}

}  // namespace treadle
