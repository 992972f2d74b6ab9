#include "models/heads.h"

#include <algorithm>

#include "base/error.h"
#include "batch/symbols.h"
#include "models/saved_tensors.h"
#include "ops/linear.h"
#include "ops/movement.h"
#include "ops/sources.h"

namespace treadle {
namespace {

// The hidden states that have a target; other rows skip the vocabulary product.
Value scored_rows(Graph& graph, Value hidden, const std::string& prefix = "") {
  const Value rows = graph.add(
      ops::Input(prefix + inputs::kRows, Type(DType::i32, {Dim::symbol(prefix + symbols::kRows)})));
  return graph.add(ops::Gather(graph.type(hidden).dtype()), {hidden, rows});
}

}  // namespace

const ParameterSpec& head_parameter(const ModelDefinition& model) {
  for (const Node& node : (model.base_graph ? *model.base_graph : model.graph).nodes()) {
    const auto* parameter = node.as<ops::Parameter>();
    if (parameter && node.outputs[0] == model.head) return model.parameter(parameter->key);
  }
  throw GraphError("the head is no parameter");
}

Value add_target_input(Graph& graph, const std::string& name, DType dtype,
                       const std::string& prefix) {
  return graph.add(
      ops::Input(prefix + name, Type(dtype, {Dim::symbol(prefix + symbols::kTargets)})));
}

Value add_target_states(Graph& graph, const ModelDefinition& model, DType dtype) {
  return graph.add(ops::Gather(dtype), {scored_rows(graph, model.hidden),
                                        add_target_input(graph, inputs::kTargetRows, DType::i32)});
}

void fit_head(ops::HeadBase& op, const ModelDefinition& model) {
  op.soft_cap = model.logit_cap;
  op.chunk_rows = 192;  // One block of tokens in the CPU's products.
  if (model.graph.type(model.hidden).dtype() == DType::bf16) {
    // On a GPU, small chunks would spend their time reading the weight's gradient.
    op.chunk_rows = 1024;
    op.kept_elements = int64_t{1} << 29;
  }
}

Value add_logprobs(Graph& graph, const ModelDefinition& model, Value hidden, double temperature,
                   const std::string& prefix) {
  ops::LogProbHead op(temperature);
  fit_head(op, model);
  return graph.add(op, {scored_rows(graph, hidden, prefix), add_head(graph, model),
                        add_target_input(graph, inputs::kTargetRows, DType::i32, prefix),
                        add_target_input(graph, inputs::kTargetIds, DType::i32, prefix)});
}

Value add_hits(Graph& graph, const ModelDefinition& model, Value logprobs) {
  const Node head = *std::ranges::find(graph.nodes(), logprobs, [](const Node& node) {
    return node.outputs.empty() ? Value() : node.outputs[0];
  });
  return graph.add(ops::IsLikeliest(model.vocab_size),
                   {head.outputs[3], head.inputs[2], head.inputs[3]});
}

Graph scoring_graph(const ModelDefinition& model, double temperature, bool with_adapters) {
  Graph graph = with_adapters || !model.base_graph ? model.graph : *model.base_graph;
  graph.results()["logprobs"] = add_logprobs(graph, model, model.hidden, temperature);
  return graph;
}

Graph teaching_graph(const ModelDefinition& model) {
  Graph graph = model.graph;
  graph.results()["states"] = add_target_states(graph, model, DType::f32);
  return graph;
}

Graph sampling_graph(const ModelDefinition& model, int64_t top_tokens) {
  Graph graph = without_replacing(model);
  Value logits =
      graph.add(ops::Linear(/*widens=*/true), {scored_rows(graph, model.hidden), model.head});
  if (model.logit_cap != 0) logits = graph.add(ops::SoftCap(model.logit_cap), {logits});
  const Value rows = add_target_input(graph, inputs::kTargetRows, DType::i32);
  const Type rules(DType::f64, {Dim::symbol(symbols::kRows), ops::Sample::kRuleWidth});
  const Values drawn =
      graph.add_all(ops::Sample(), {logits, rows, add_target_input(graph, "uniforms", DType::f64),
                                    graph.add(ops::Input("rules", rules))});
  graph.results() = {{"tokens", drawn[0]}, {"logprobs", drawn[1]}, {"entropy", drawn[2]}};
  if (top_tokens > 0) {
    const Values top = graph.add_all(ops::TopTokens(top_tokens), {logits, rows, drawn[0]});
    graph.results().insert({{"top_ids", top[0]}, {"top_margins", top[1]}});
  }
  return graph;
}

}  // namespace treadle
