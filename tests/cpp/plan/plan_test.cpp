#include <gtest/gtest.h>

#include <random>

#include "batch/bins.h"
#include "batch/packer.h"
#include "batch/workload.h"
#include "ops/collectives.h"
#include "ops/linear.h"
#include "ops/movement.h"
#include "ops/sources.h"
#include "plan/priced_graph.h"

namespace treadle {
namespace {

TEST(Workload, IsDealtAsThePackerDealsEqualRows) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const int rows = up_to(40), length = 1 + up_to(20), budget = up_to(100);
    const int replicas = up_to(4), stages = up_to(3);
    SCOPED_TRACE(seed);
    Sequences sequences;
    for (int32_t id = 0; id < rows; ++id)
      sequences.push_back({"", Tokens(length, id), Tokens(length, id)});

    size_t count = 0, fullest = 0, busiest = 0;
    for (int replica = 0; replica < replicas; ++replica) {
      const auto batches = pack(sequences, {budget, Coverage::whole}, {replicas, replica, stages});
      size_t tokens = 0;
      for (const MicroBatch& batch : batches) {
        fullest = std::max(fullest, batch.forest.tokens.size());
        tokens += batch.forest.tokens.size();
      }
      count = batches.size();
      busiest = std::max(busiest, tokens);
    }
    const MicroBatches assigned =
        estimate_micro_batches({rows, 1.0 * length, 1.0 * length, length, 1, 0, 0, budget},
                               replicas, least_micro_batches(stages));
    EXPECT_EQ(assigned.count, count);
    EXPECT_EQ(assigned.fullest.tokens, fullest);
    EXPECT_NEAR(assigned.mean.tokens * assigned.count, busiest, 1e-6);
  }
}

TEST(Workload, AGroupSharesItsPromptUntilItSplits) {
  Workload work{1, 10, 10, 10, 1, /*completions=*/4, /*completion_length=*/5, 30};
  const ForestSize whole = estimate_micro_batches(work, 1, 1).mean;
  EXPECT_EQ(whole.tokens, 30);
  EXPECT_EQ(whole.targets, 20);
  EXPECT_EQ(whole.pairs, 55 + 4 * (11 + 12 + 13 + 14 + 15));
  work.micro_batch_tokens = 20;
  EXPECT_EQ(estimate_micro_batches(work, 1, 1).count, 2);
  EXPECT_EQ(estimate_micro_batches(work, 1, 1).fullest.tokens, 20);
}

Value input(Graph& graph, int64_t width) {
  return graph.add(ops::Input("x", Type(DType::f32, {Dim::symbol("tokens"), width})));
}

TEST(PricedGraph, HoldsAValueUntilItsLastReaderOrThatOfItsView) {
  Graph graph;
  const Value x = input(graph, 8), w = graph.add(ops::Parameter("w", Type(DType::f32, {8, 8})));
  const Value first = graph.add(ops::Linear(), {x, w});
  const Value view = graph.add(ops::StopGradient(), {first});
  const Value second = graph.add(ops::Linear(), {x, w});
  graph.add_all(ops::AccumulateGrad("w"), {graph.add(ops::LinearWeightGrad(), {second, view})});

  const PricedGraph priced(graph, {{"tokens", 10}}, {});
  EXPECT_EQ(priced.held_bytes(4), 320);
  EXPECT_EQ(priced.peak_bytes(0, 7), 640);  // The weight's gradient goes straight to its sum.
  EXPECT_EQ(priced.held_bytes(6), 0);
  EXPECT_EQ(priced.cost(0, 7).flops, 3 * 2 * 10 * 8 * 8);
}

TEST(PricedGraph, OnlyWhatLeavesADomainTakesTheFarLink) {
  const Mesh mesh{.dp = 16, .ep = 16};
  Graph graph;
  const Value x = input(graph, 4);
  graph.add(ops::AllToAll(mesh.groups(Axis::ep), Dim::symbol("tokens")), {x});
  graph.add(ops::AllGather(mesh.groups(Axis::dp)), {x});
  const PricedGraph priced(graph, {{"tokens", 16}}, {.domain = 4, .near = {8}, .far = {1}});

  // Of 16 runs of 16 bytes, 3 go to neighbours and 12 farther.
  const Traffic exchange = priced.cost(1).traffic.at("ep");
  EXPECT_EQ(exchange.bytes, 15 * 16);
  EXPECT_EQ(exchange.seconds, 3 * 16 / 8 + 12 * 16);
  // Of the 15 pieces that a rank lacks, it fetches 3 from afar, and its neighbours the other 9.
  const Traffic gather = priced.cost(2).traffic.at("dp");
  EXPECT_EQ(gather.bytes, 15 * 256);
  EXPECT_EQ(gather.seconds, 12 * 256 / 8 + 3 * 256);
}

}  // namespace
}  // namespace treadle
