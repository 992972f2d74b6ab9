#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "batch/bins.h"
#include "batch/context_share.h"
#include "objectives/auxiliary.h"
#include "objectives/grpo.h"
#include "objectives/loss.h"
#include "ops/collectives.h"
#include "ops/sources.h"
#include "passes/combine_collectives.h"

namespace treadle {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

ModelDefinition tiny_glm() {
  return define_model(Config::parse(R"({"model_type": "glm_moe_dsa", "vocab_size": 19,
      "hidden_size": 8, "intermediate_size": 10, "moe_intermediate_size": 7, "num_hidden_layers": 4,
      "num_attention_heads": 6, "q_lora_rank": 4, "kv_lora_rank": 4, "qk_nope_head_dim": 2,
      "qk_rope_head_dim": 2, "v_head_dim": 2, "index_n_heads": 2, "index_head_dim": 4,
      "index_topk": 5, "indexer_types": ["full", "shared", "shared", "full"],
      "n_routed_experts": 6, "num_experts_per_tok": 2, "first_k_dense_replace": 1})"),
                      {.auxiliary = {0.1, 0.1, false, 0.1, 0.001}});
}

Program compile(const Parallel& parallel, int rank = 0) {
  const ModelDefinition model = tiny_glm();
  return compile_training(objective_of(training_graph(model, SftLoss())), model,
                          Partition(model, parallel), rank, Recompute::none);
}

TEST(Compile, OneProcessHoldsNoCollective) {
  EXPECT_THAT(compile({}).collectives(), IsEmpty());
  const std::map<std::string, int> written = compile({.simplify = false}).collectives();
  for (const char* kind :
       {"all_reduce tp", "all_gather cp", "all_to_all ep", "reduce_scatter replicas"}) {
    EXPECT_TRUE(written.contains(kind)) << kind;
  }
}

TEST(Compile, DataParallelismReducesOnceAStepInBuckets) {
  const Program program = compile({.mesh = {.dp = 3}});
  EXPECT_THAT(program.collectives(), ElementsAre(Pair(::testing::StartsWith("all_gather"), 1),
                                                 Pair(::testing::StartsWith("reduce_scatter"), 1)));
  for (const Node& node : program.stages[0].graph.nodes()) EXPECT_FALSE(node.as<ops::Collective>());
}

TEST(Compile, ASelectionCrossesACutInsideItsGroup) {
  const Stage stage = compile({.mesh = {.pp = 3}, .layout = "Et|t|ttmL"}, 1).stages[0];
  const Type selection(DType::i32, {Dim::symbol("tokens"), 5});
  EXPECT_EQ(std::ranges::count(stage.graph.types(stage.received(Pass::forward)), selection), 1);
  EXPECT_EQ(std::ranges::count(stage.graph.types(stage.sent(Pass::forward)), selection), 1);
  EXPECT_EQ(stage.sent(Pass::backward).size(), 1);
}

TEST(Partition, SharesMakeUpEachParameterOnce) {
  const ModelDefinition model = tiny_glm();
  for (const Mesh& mesh : {Mesh{2, 3, 2, 3, 2}, Mesh{3, 2, 3, 1, 3}, Mesh{5, 6, 1, 1, 1}}) {
    const Partition partition(model, {mesh});
    for (const ParameterSpec& parameter : model.parameters) {
      std::vector<int> covered(element_count(parameter.shape));
      for (int rank : mesh.ranks()) {
        if (!partition.answers_for(parameter, rank)) continue;
        partition.part(parameter, rank)
            .for_each_run(partition.share(parameter, rank),
                          [&](int64_t begin, int64_t, int64_t length) {
                            for (int64_t i = begin; i < begin + length; ++i) ++covered.at(i);
                          });
      }
      EXPECT_THAT(covered, ::testing::Each(1)) << parameter.name;
    }
  }
}

TEST(CombineCollectives, KeepsOneBucketUnderWay) {
  Graph graph;
  const SharedGroups groups = Mesh{.dp = 2}.groups(Axis::dp);
  for (const char* name : {"a", "b", "c"}) {
    const Value x = graph.add(ops::Parameter(name, {DType::f32, {2}}));
    graph.add_all(ops::Store(name), {graph.add(ops::AllReduce(groups), {x})});
  }
  EXPECT_TRUE(combine_collectives(graph, 16));
  EXPECT_EQ(graph.str(), R"(%0: f32[2] = parameter{a}()
%2: f32[2] = parameter{b}()
%1: f32[2], %3: f32[2] = all_reduce{dp}(%0, %2)
%4: f32[2] = parameter{c}()
%5: f32[2] = all_reduce{dp}(%4)
store{a}(%1)
store{b}(%3)
store{c}(%5)
)");
}

std::vector<int32_t> rows_in(const std::vector<RowRange>& ranges) {
  std::vector<int32_t> rows;
  for (RowRange range : ranges) {
    for (int32_t row = range.begin; row < range.end(); ++row) rows.push_back(row);
  }
  return rows;
}

// By query, the keys that it sees. Both are turned into rows of the forest.
void add_views(const AttentionLayout& layout, const std::vector<int32_t>& queries,
               const std::vector<int32_t>& keys, std::map<int32_t, std::vector<int32_t>>& views) {
  for (const AttentionSegment& segment : layout) {
    std::vector<int32_t> seen;
    for (int32_t key : rows_in(segment.keys)) seen.push_back(keys.at(key));
    for (int32_t query = segment.queries.end(); query-- > segment.queries.begin; seen.pop_back()) {
      EXPECT_TRUE(views.emplace(queries.at(query), seen).second);
    }
  }
}

TEST(ShareContext, EveryTokenSeesWhatItSeesInTheWholeForest) {
  std::mt19937 random(0);
  for (int round = 0; round < 200; ++round) {
    Forest forest;
    for (int segment = 0; segment < round % 7; ++segment) {
      forest.add_segment(Tokens(1 + random() % 20),
                         static_cast<int32_t>(random() % (segment + 1)) - 1);
    }
    const int ranks = 1 + round % 5;
    std::vector<ContextShare> shares;
    std::vector<int32_t> gathered;
    for (int rank = 0; rank < ranks; ++rank) {
      const ContextShare& share = shares.emplace_back(share_context(forest, ranks, rank));
      gathered.insert(gathered.end(), share.rows.begin(), share.rows.end());
      gathered.resize(int64_t{share.longest} * (rank + 1), -1);
      EXPECT_GE(std::ssize(share.rows) + 4, share.longest);
    }
    std::map<int32_t, std::vector<int32_t>> actual, expected;
    for (const ContextShare& share : shares) add_views(share.layout, share.rows, gathered, actual);
    const std::vector<int32_t> all = rows_in({{0, static_cast<int32_t>(forest.tokens.size())}});
    add_views(forest.attention_layout(), all, all, expected);
    EXPECT_EQ(actual, expected);
  }
}

TEST(ShareContext, ALongSequenceCostsEveryRankTheSame) {
  Forest forest;
  forest.add_segment(Tokens(1200));
  for (int rank = 0; rank < 3; ++rank) {
    const std::vector<int32_t> rows = share_context(forest, 3, rank).rows;
    EXPECT_EQ(std::accumulate(rows.begin(), rows.end(), 0), 1200 * 1199 / 2 / 3);
  }
}

TEST(DealBins, GivesEachLoadOnePlaceAndEachReplicaEquallyManyBins) {
  std::mt19937 random(0);
  for (int round = 0; round < 300; ++round) {
    std::vector<Load> loads(random() % 30);
    for (Load& load : loads) load = {static_cast<int64_t>(1 + random() % 60), 1.0 + random() % 100};
    const std::vector<Bins> assigned = assign_bins(loads, 50, 1 + round % 4, 1 + round % 7);
    std::vector<int> places(loads.size());
    for (const Bins& own : assigned) {
      EXPECT_EQ(own.size(), assigned[0].size());
      for (const Bin& bin : own) {
        EXPECT_TRUE(bin.load.tokens <= 50 || bin.items.size() == 1);
        for (size_t item : bin.items) ++places[item];
      }
    }
    EXPECT_THAT(places, ::testing::Each(1));
  }
}

TEST(Pack, BalancesByCostAndNotByTokens) {
  Sequences rows;
  for (int32_t id = 0; id <= 10; ++id) {
    const Tokens ids(id < 10 ? 21 : 101, id);
    rows.push_back({"", ids, ids});
  }
  const PackLayout by_pairs{.replicas = 2, .costs = {.token = 1, .pair = 1}};
  EXPECT_EQ(pack(rows, {1000}, by_pairs).at(0).forest.tokens.size(), 100);
  EXPECT_EQ(pack(rows, {1000}, {.replicas = 2}).at(0).forest.tokens.size(), 160);
}

}  // namespace
}  // namespace treadle
