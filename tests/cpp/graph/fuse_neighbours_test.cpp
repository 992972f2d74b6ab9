#include "passes/fuse_neighbours.h"

#include <gmock/gmock.h>

#include "models/heads.h"
#include "objectives/auxiliary.h"
#include "objectives/grpo.h"
#include "objectives/loss.h"
#include "ops/fused.h"
#include "ops/sources.h"
#include "passes/fuse_linears.h"

namespace treadle {
namespace {

ModelDefinition three_layers_of_experts() {
  return define_model(Config::parse(R"({"model_type": "qwen3_moe", "vocab_size": 16,
      "hidden_size": 8, "moe_intermediate_size": 6, "num_hidden_layers": 3, "head_dim": 4,
      "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4,
      "num_experts_per_tok": 2})"));
}

int64_t occurrences(const Stage& stage, std::string_view op) {
  return std::ranges::count(stage.graph.nodes(), op, [](const Node& n) { return n.op->name(); });
}

TEST(FuseRowOps, JoinsEveryResidualAndGateInTraining) {
  const ModelDefinition model = three_layers_of_experts();
  Stage stage = compile_training(objective_of(training_graph(model, SftLoss())), model,
                                 Partition(model), 0, Recompute::none)
                    .stages[0];
  EXPECT_TRUE(fuse_row_ops(stage));
  EXPECT_EQ(occurrences(stage, "add_norm"), 6);
  EXPECT_EQ(occurrences(stage, "norm_grad_add"), 6);
  EXPECT_EQ(occurrences(stage, "gated_halves_grad"), 3);
  for (const char* gone : {"split", "concat", "activation", "activation_grad"}) {
    EXPECT_EQ(occurrences(stage, gone), 0) << gone;
  }
  EXPECT_FALSE(fuse_row_ops(stage));
}

TEST(FuseLinears, JoinsQueriesKeysAndValuesOnceInEachPassThatComputesThem) {
  const ModelDefinition model = three_layers_of_experts();
  for (const auto& [mode, joined] : {std::pair(Recompute::none, 3), {Recompute::full, 5}}) {
    Stage stage = compile_training(objective_of(training_graph(model, SftLoss())), model,
                                   Partition(model), 0, mode)
                      .stages[0];
    const int64_t before = occurrences(stage, "linear");
    EXPECT_TRUE(fuse_linears(stage));
    EXPECT_GE(occurrences(stage, "linears"), joined);
    EXPECT_EQ(occurrences(stage, "linear"), before - 3 * occurrences(stage, "linears"));
    EXPECT_EQ(stage.ends.back(), stage.graph.nodes().size());
    EXPECT_FALSE(fuse_linears(stage));
  }
}

TEST(FuseEpilogues, AddsResidualsAndGradientsAsTheProductsWrite) {
  const ModelDefinition model = three_layers_of_experts();
  Stage stage = compile_training(objective_of(training_graph(model, SftLoss())), model,
                                 Partition(model), 0, Recompute::none)
                    .stages[0];
  const int64_t adds = occurrences(stage, "add");
  EXPECT_TRUE(fuse_epilogues(stage));
  EXPECT_EQ(occurrences(stage, "linear_add"), 3);
  // In each layer, those of two of q, k and v, and the router's.
  EXPECT_EQ(occurrences(stage, "linear_input_grad_add"), 9);
  EXPECT_EQ(occurrences(stage, "add"), adds - 12);
  EXPECT_EQ(stage.ends.back(), stage.graph.nodes().size());
  EXPECT_FALSE(fuse_epilogues(stage));
}

TEST(FuseEpilogues, LeavesAProductThatIsReadTwiceOrComesBeforeItsAddend) {
  Stage stage;
  Graph& graph = stage.graph;
  const Value x = graph.add(ops::Input("x", {DType::f32, {4, 4}}));
  const Value shown = graph.results()["shown"] = graph.add(ops::Linear(), {x, x});
  graph.add(ops::Add(), {x, shown});
  const Value doubled = graph.add(ops::Linear(), {x, x});
  graph.add(ops::Add(), {doubled, doubled});
  const Value early = graph.add(ops::Linear(), {x, x});
  graph.add(ops::Add(), {early, graph.add(ops::Scale(2), {x})});
  EXPECT_FALSE(fuse_epilogues(stage));
}

TEST(FuseRowOps, WritesTurnedKeysStraightToTheCache) {
  const ModelDefinition model = three_layers_of_experts();
  Stage stage = compile_decoding(sampling_graph(model), Partition(model), 0).stages[0];
  fuse_row_ops(stage);
  EXPECT_EQ(occurrences(stage, "rope_cache_write"), 3);
  EXPECT_EQ(occurrences(stage, "rope"), 3);
  EXPECT_EQ(occurrences(stage, "cache_write"), 3);
}

TEST(FuseRowOps, KeepsWhatEachPassReceivesAndSends) {
  const ModelDefinition model = three_layers_of_experts();
  for (const Schedule schedule : {Schedule::one_f_one_b, Schedule::zb_h1}) {
    const Partition partition(model, {.mesh = {.pp = 3}, .schedule = schedule});
    for (int rank = 0; rank < 3; ++rank) {
      const Stage before = compile_training(objective_of(training_graph(model, SftLoss())), model,
                                            partition, rank, Recompute::full)
                               .stages[0];
      Stage after = before;
      EXPECT_TRUE(fuse_row_ops(after));
      for (const Pass pass : {Pass::forward, Pass::backward}) {
        EXPECT_TRUE(after.graph.nodes()[after.end(pass) - 1].as<ops::Send>());
        EXPECT_EQ(after.received(pass), before.received(pass));
        EXPECT_EQ(after.sent(pass), before.sent(pass));
      }
      EXPECT_EQ(after.end(Pass::weights), after.graph.nodes().size());
    }
  }
}

TEST(FuseRowOps, LeavesAValueThatSomethingElseNeeds) {
  Stage stage;
  Graph& graph = stage.graph;
  const Type rows(DType::f32, {5, 4});
  const Value x = graph.add(ops::Input("x", rows));
  const Value w = graph.add(ops::Input("w", {DType::f32, {4}}));
  const Value slots = graph.add(ops::Input("slots", {DType::i32, {5}}));

  const Value sum = graph.add(ops::Add(), {x, x});
  graph.add(ops::Scale(2), {sum});
  graph.add(ops::Norm(1, false), {sum, w});

  const Value dx = graph.add(ops::NormGrad(1, false), {x, x, w});
  graph.add(ops::Add(), {graph.add(ops::Scale(3), {x}), dx});

  const Value turned = graph.results()["turned"] = graph.add(ops::Rope(4), {x, x});
  graph.add(ops::CacheWrite(), {x, turned, slots});

  const Values halves = graph.add_all(ops::Split(1, {2, 2}), {x});
  graph.add(ops::Activation(ops::Nonlinearity::silu), {halves[1], halves[0]});

  const std::string before = graph.str();
  EXPECT_FALSE(fuse_row_ops(stage));
  EXPECT_EQ(graph.str(), before);
}

}  // namespace
}  // namespace treadle
