#include <gmock/gmock.h>

#include "base/error.h"
#include "models/heads.h"
#include "objectives/auxiliary.h"
#include "objectives/grpo.h"
#include "objectives/loss.h"
#include "ops/attention.h"
#include "ops/losses.h"
#include "ops/norm.h"
#include "ops/sources.h"
#include "passes/differentiate.h"
#include "passes/recompute.h"
#include "passes/remove_dead_nodes.h"
#include "passes/use_kv_cache.h"

namespace treadle {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Type rows_of(int64_t width) { return {DType::f32, {Dim::symbol("tokens"), width}}; }

// y = linear(norm(x, g), w), differentiated.
Graph normed_product(bool train_g, bool train_w) {
  Graph graph;
  const Value x = graph.add(ops::Input("x", rows_of(4)));
  const Value g = graph.add(ops::Parameter("g", {DType::f32, {4}}, train_g));
  const Value w = graph.add(ops::Parameter("w", {DType::f32, {8, 4}}, train_w));
  const Value y = graph.add(ops::Linear(), {graph.add(ops::Norm(0.5, false), {x, g}), w});
  graph.results()["y"] = y;
  differentiate(graph, {{y, graph.add(ops::Input("dy", rows_of(8)))}});
  remove_dead_nodes(graph);
  return graph;
}

int count(const Graph& graph, std::string_view op) {
  return std::ranges::count(graph.nodes(), op, [](const Node& node) { return node.op->name(); });
}

ModelDefinition tiny_llama() {
  return define_model(Config::parse(R"({"model_type": "llama", "vocab_size": 16, "hidden_size": 8,
      "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 3,
      "tie_word_embeddings": true})"));
}

Graph sft_graph(const ModelDefinition& model, Recompute mode) {
  return compile_training(objective_of(training_graph(model, SftLoss())), model, Partition(model),
                          0, mode)
      .stages[0]
      .graph;
}

TEST(Graph, RefusesInputsThatDoNotFit) {
  Graph graph;
  const Value x = graph.add(ops::Input("x", rows_of(4)));
  const Value w = graph.add(ops::Parameter("w", {DType::f32, {8, 5}}));
  const auto add_linear = [&] { graph.add(ops::Linear(), {x, w}); };
  EXPECT_THAT(add_linear, ThrowsMessage<GraphError>(HasSubstr("(f32[tokens,4], f32[8,5])")));
}

TEST(Graph, VerifierCatchesAUseBeforeItsDefinition) {
  Graph graph = normed_product(true, true);
  std::vector<Node> nodes = graph.take_nodes();
  std::swap(nodes[3], nodes[4]);
  for (Node& node : nodes) graph.put_back(std::move(node));
  EXPECT_THAT([&] { graph.verify(); }, ThrowsMessage<GraphError>(HasSubstr("linear reads %3")));
}

TEST(Differentiate, AFrozenWeightCostsNoWeightGradient) {
  const Graph graph = normed_product(true, false);
  EXPECT_EQ(count(graph, "linear_weight_grad"), 0);
  EXPECT_EQ(count(graph, "linear_input_grad"), 1);
  EXPECT_EQ(count(graph, "accumulate_grad"), 1);
}

TEST(Differentiate, ATiedWeightIsAddedToOnceForEachUse) {
  const ModelDefinition model = tiny_llama();
  EXPECT_EQ(count(sft_graph(model, Recompute::none), "accumulate_grad"),
            model.parameters.size() + 1);
}

TEST(Recompute, RunsCheapOpsAgainJustBeforeTheirUse) {
  Graph graph = normed_product(false, true);
  EXPECT_TRUE(recompute(graph, Recompute::none));
  EXPECT_EQ(graph.str(), R"(%0: f32[tokens,4] = input{x}()
%1: f32[4] = parameter{g}()
%2: f32[8,4] = parameter{w}()
%3: f32[tokens,4] = norm{rms 0.5}(%0, %1)
%4: f32[tokens,8] = linear(%3, %2)
%5: f32[tokens,8] = input{dy}()
%8: f32[tokens,4] = norm{rms 0.5}(%0, %1)
%7: f32[8,4] = linear_weight_grad(%5, %8)
accumulate_grad{w}(%7)
return y = %4
)");
}

TEST(Recompute, FullKeepsOneValueForEachLayer) {
  const Graph graph = sft_graph(tiny_llama(), Recompute::full);
  std::set<int32_t> made_in_layers, kept;
  for (const Node& node : graph.nodes()) {
    if (node.scope.phase == Phase::backward) {
      for (Value input : node.inputs) {
        if (made_in_layers.contains(input.id)) kept.insert(input.id);
      }
    } else if (node.scope.layer >= 0 && !node.inputs.empty()) {
      for (Value output : node.outputs) made_in_layers.insert(output.id);
    }
  }
  EXPECT_EQ(kept.size(), 3);
}

TEST(UseKvCache, ChangesOnlyTheKeys) {
  Graph graph = sampling_graph(tiny_llama());
  const int products = count(graph, "linear");
  use_kv_cache(graph);
  const std::vector<CacheInput> caches = caches_of(graph);
  ASSERT_EQ(caches.size(), 6);
  EXPECT_EQ(caches[0].type.str(), "f32[keys,8]");
  EXPECT_EQ(count(graph, "keys"), 0);
  EXPECT_EQ(count(graph, "linear"), products);

  graph.results().clear();
  remove_dead_nodes(graph);
  EXPECT_EQ(count(graph, "cache_write"), 6);
  EXPECT_EQ(count(graph, "sample"), 0);
}

}  // namespace
}  // namespace treadle
