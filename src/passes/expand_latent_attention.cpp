#include "passes/expand_latent_attention.h"

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/latent_attention.h"
#include "ops/linear.h"
#include "passes/replacements.h"

namespace treadle {
namespace {

constexpr int64_t kMaxHeadDim = 256;  // Flash attention's.

// Appends the nodes that give the output of `last`, or returns none if it ends no such pattern.
Value expand(Graph& graph, const Node& last, const std::vector<const Node*>& makers) {
  const auto* values = last.as<ops::HeadLinear>();
  if (!values) return {};
  const Node& attention = *makers[last.inputs[0].id];
  const auto* op = attention.as<ops::LatentAttention>();
  if (!op || attention.inputs.size() != 2) return {};
  const Node& query = *makers[attention.inputs[0].id];
  if (!query.as<ops::Concat>() || !makers[query.inputs[0].id]->as<ops::HeadLinear>()) return {};

  const Value kv = attention.inputs[1], up = last.inputs[1];
  const int64_t heads = values->heads, plain = values->first_row, value = values->rows;
  const int64_t turning = graph.type(kv).width() - op->value_width;
  const int64_t width = std::max(plain + turning, value);
  if (width > kMaxHeadDim) return {};
  const auto head_of = [&](Values parts, int64_t filled) {
    const Type rest = graph.type(parts[0]).with_dim(1, heads * (width - filled));
    if (filled < width) parts.push_back(graph.add(ops::Fill(rest, 0)));
    return parts.size() == 1 ? parts[0] : graph.add(ops::Concat(heads), parts);
  };

  const Values latent = graph.add_all(ops::Split(1, {op->value_width, turning}), {kv});
  const Values own =
      graph.add_all(ops::Split(heads, {plain, value}), {graph.add(ops::Linear(), {latent[0], up})});
  const Value q =
      head_of({makers[query.inputs[0].id]->inputs[0], query.inputs[1]}, plain + turning);
  const Value k =
      head_of({own[0], graph.add(ops::RepeatHeads(heads), {latent[1]})}, plain + turning);
  const Value y = graph.add(ops::Attention(width, op->scale), {q, k, head_of({own[1]}, value)});
  return value == width ? y : graph.add(ops::Split(heads, {value, width - value}), {y});
}

}  // namespace

bool expand_latent_attention(Graph& graph) {
  std::vector<Node> nodes = graph.take_nodes();
  std::vector<const Node*> makers(graph.num_values());
  Replacements replacements(graph);
  const Scope scope = graph.scope;
  bool changed = false;
  for (Node& node : nodes) {
    replacements.apply_to_inputs(node);
    for (Value output : node.outputs) makers[output.id] = &node;
    graph.put_back(node);
    graph.scope = node.scope;
    if (const Value y = expand(graph, node, makers)) {
      replacements.add(node.outputs[0], y);
      changed = true;
    }
  }
  graph.scope = scope;
  graph.verify();
  return changed;
}

}  // namespace treadle
