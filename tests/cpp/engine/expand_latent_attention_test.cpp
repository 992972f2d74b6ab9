#include "passes/expand_latent_attention.h"

#include <gtest/gtest.h>

#include "ops/latent_attention.h"
#include "ops/movement.h"
#include "ops/sources.h"
#include "passes/differentiate.h"
#include "passes/remove_dead_nodes.h"
#include "runtime/executor.h"

namespace treadle {
namespace {

constexpr int64_t kHeads = 3, kRank = 7, kPlain = 4, kTurning = 2;

TensorMap output_and_gradients(int64_t value, bool expands) {
  Forest forest;
  for (int32_t parent : {-1, 0, 0, -1}) forest.add_segment(Tokens(5), parent);
  const int64_t t = std::ssize(forest.tokens);
  Graph graph;
  Feed feed{.layout = forest.attention_layout()};
  Values in;
  const auto input = [&](int64_t rows, int64_t width) {
    const std::string name = std::to_string(in.size());
    feed.inputs[name] =
        (at::arange(rows * width, at::kDouble).square() + std::ssize(in)).sin().view({rows, width});
    return in.emplace_back(graph.add(ops::Input(name, Type(DType::f64, {rows, width}))));
  };
  const Value up = input(kHeads * (kPlain + value), kRank), dy = input(t, kHeads * value);
  const Value plain = input(t, kHeads * kPlain), kv = input(t, kRank + kTurning);
  const Value q = graph.add(ops::Concat(kHeads),
                            {graph.add(ops::HeadLinear(kHeads, 0, kPlain, true), {plain, up}),
                             input(t, kHeads * kTurning)});
  const Value y = graph.add(ops::HeadLinear(kHeads, kPlain, value, false),
                            {graph.add(ops::LatentAttention(kRank, 0.3), {q, kv}), up});
  const Value result = graph.results()["y"] = graph.add(ops::View(graph.type(y)), {y});
  if (expands) {
    EXPECT_TRUE(expand_latent_attention(graph));
  }
  std::erase(in, dy);
  for (Value gradient : differentiate(graph, {{result, dy}}, in))
    graph.results()["gradient " + std::to_string(graph.results().size())] = gradient;
  remove_dead_nodes(graph);
  EXPECT_EQ(graph.str().find("latent_attention") == std::string::npos, expands);
  return Executor(std::move(graph), Backend::named("reference")).run(feed);
}

TEST(ExpandLatentAttention, ChangesNeitherTheOutputNorAGradient) {
  for (int64_t value : {kPlain, kPlain + kTurning, 2 * kPlain}) {
    const TensorMap expanded = output_and_gradients(value, true);
    for (const auto& [name, expected] : output_and_gradients(value, false))
      EXPECT_TRUE(expanded.at(name).allclose(expected, 1e-10, 1e-10)) << name << ", " << value;
  }
}

}  // namespace
}  // namespace treadle
