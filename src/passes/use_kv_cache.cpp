#include "passes/use_kv_cache.h"

#include "ops/attention.h"
#include "ops/sources.h"
#include "passes/split_stages.h"

namespace treadle {
namespace {

constexpr std::string_view kCachePrefix = "cache.";

}  // namespace

void use_kv_cache(Graph& graph, const StageLayout& layout) {
  std::map<std::string, Value> lists;
  const auto by_token = [&](const std::string& name) {
    Value& list = lists[name];
    if (!list)
      list = graph.add(ops::Input(name, Type(DType::i32, {Dim::symbol(symbols::kTokens)})));
    return list;
  };
  int caches = 0;
  const auto new_cache = [&](DType dtype, const std::string& pool, int64_t width) {
    const std::string name = std::string(kCachePrefix) + std::to_string(caches++);
    return graph.add(ops::Input(name, Type(dtype, {Dim::symbol(pool), width})));
  };

  Values replacements(graph.num_values());
  std::map<std::tuple<int32_t, int64_t, int>, Value> written;  // By value, window and stage.
  for (Node& node : graph.take_nodes()) {
    graph.scope = node.scope;
    for (Value& input : node.inputs) {
      if (replacements[input.id]) input = replacements[input.id];
    }
    const Types in = graph.types(node.inputs);
    const LayerState state = node.op->layer_state(in);
    if (node.as<ops::Keys>()) {
      Value& cache = written[{node.inputs[0].id, state.window, stage_of(node.scope, layout)}];
      if (!cache) {
        cache = new_cache(in[0].dtype(), for_window(symbols::kKeys, state.window), in[0].width());
        cache = graph.add(
            ops::CacheWrite(),
            {cache, node.inputs[0], by_token(for_window(inputs::kCacheSlots, state.window))});
      }
      replacements[node.outputs[0].id] = cache;
      continue;
    }
    if (state.width > 0) {
      node.inputs.insert(node.inputs.end(),
                         {new_cache(ops::wide(in[0].dtype()), symbols::kStates, state.width),
                          by_token(inputs::kStatesFrom), by_token(inputs::kStatesTo)});
    }
    graph.put_back(std::move(node));
  }
  graph.scope = {};
  graph.verify();
}

std::vector<CacheInput> caches_of(const Graph& graph) {
  std::vector<CacheInput> caches;
  for (const Node& node : graph.nodes()) {
    const auto* input = node.as<ops::Input>();
    if (input && input->key.starts_with(kCachePrefix)) caches.push_back({input->key, input->type});
  }
  return caches;
}

}  // namespace treadle
