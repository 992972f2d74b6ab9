#include "compiler/compile.h"

#include "base/error.h"
#include "ops/collectives.h"
#include "ops/elementwise.h"
#include "ops/latent_attention.h"
#include "ops/sources.h"
#include "passes/differentiate.h"
#include "passes/drop_unread_rows.h"
#include "passes/expand_latent_attention.h"
#include "passes/gather_weights.h"
#include "passes/keep_no_logits.h"
#include "passes/remove_dead_nodes.h"
#include "passes/shard.h"
#include "passes/simplify_collectives.h"

namespace treadle {
namespace {

Graph shard_live_nodes(Graph graph, const Partition& partition, int rank, bool splits_context) {
  remove_dead_nodes(graph);
  drop_unread_rows(graph);
  return shard(graph, partition.mesh(), rank, splits_context);
}

// For passes with the whole forest at hand. Activations are bf16 only where a GPU's kernels run,
// and there training need not round as decoding does.
Graph shard_for_forests(Graph graph, const Partition& partition, int rank) {
  graph = shard_live_nodes(std::move(graph), partition, rank, true);
  const bool in_bf16 = std::ranges::any_of(graph.nodes(), [&](const Node& node) {
    return node.as<ops::LatentAttention>() && graph.type(node.outputs[0]).dtype() == DType::bf16;
  });
  if (in_bf16 && expand_latent_attention(graph)) remove_dead_nodes(graph);
  return graph;
}

void simplify(Graph& graph, const Partition& partition) {
  if (partition.simplifies()) simplify_collectives(graph);
  remove_dead_nodes(graph);
}

Program stage_forward_graph(Graph& graph, const Partition& partition, int rank) {
  remove_vary_marks(graph);
  simplify(graph, partition);
  return {split_stages(graph, partition.layout(), partition.stages_of(rank), false)};
}

Program with_gathers(Program program, const ModelDefinition& model, const Partition& partition,
                     int rank) {
  SharedOutWeights weights;
  std::map<Axis, SharedGroups> groups;
  for (const ParameterSpec& p : model.parameters) {
    if (!partition.holds_only_share(p)) continue;
    SharedGroups& replicas = groups[p.shard_spec.replicas()];
    if (!replicas) replicas = partition.mesh().groups(p.shard_spec.replicas());
    weights[p.name] = {replicas, partition.share_length(p, rank)};
  }
  for (Stage& stage : program.stages) gather_weights(stage, weights);
  return program;
}

std::vector<std::pair<std::string, const Graph*>> graphs_of(const Program& program) {
  std::vector<std::pair<std::string, const Graph*>> graphs;
  graphs.reserve(program.stages.size());
  for (const Stage& stage : program.stages) {
    graphs.emplace_back(fmt::format("stage {}", stage.index), &stage.graph);
  }
  if (const std::optional<Update>& update = program.update) {
    graphs.insert(graphs.end(), {{"gradients over replicas", &update->scatter_gradients},
                                 {"gradients over tp", &update->sum_over_tp},
                                 {"gradients over stages", &update->sum_over_stages},
                                 {"updated weights", &update->gather_weights}});
  }
  return graphs;
}

}  // namespace

UncutTraining derive_training(Objective objective, const Partition& partition, int rank,
                              Recompute mode, const KeptNodes* kept) {
  if (mode == Recompute::full) keep_no_logits(objective.graph);
  Graph graph = shard_for_forests(std::move(objective.graph), partition, rank);
  const Value loss = graph.results().at("loss");
  std::vector<Seed> seeds = {{loss, graph.add(ops::Fill(graph.type(loss), 1))}};
  for (const std::string& name : objective.scaled_losses) {
    const Value sum = graph.results().at(name);
    seeds.push_back({sum, graph.add(ops::Input(name + ".scale", graph.type(sum)))});
  }
  differentiate(graph, seeds);
  remove_vary_marks(graph);
  remove_dead_nodes(graph);
  std::vector<DeferredSums> sums = hoist_reductions(graph);
  simplify(graph, partition);
  if (kept) read_kept(graph, *kept);
  recompute(graph, mode);
  if (kept) remove_dead_nodes(graph);
  return {std::move(graph), std::move(sums)};
}

Program cut_training(const UncutTraining& training, const ModelDefinition& model,
                     const Partition& partition, int rank) {
  return with_gathers({split_stages(training.graph, partition.layout(), partition.stages_of(rank),
                                    partition.pipeline().splits_backward()),
                       plan_update(model, partition, rank, training.sums)},
                      model, partition, rank);
}

Program compile_training(Objective objective, const ModelDefinition& model,
                         const Partition& partition, int rank, Recompute mode,
                         const KeptNodes* kept) {
  return cut_training(derive_training(std::move(objective), partition, rank, mode, kept), model,
                      partition, rank);
}

Program compile_scoring(Graph graph, const ModelDefinition& model, const Partition& partition,
                        int rank) {
  graph = shard_for_forests(std::move(graph), partition, rank);
  return with_gathers(stage_forward_graph(graph, partition, rank), model, partition, rank);
}

Program compile_decoding(Graph graph, const Partition& partition, int rank, const KeptNodes* kept) {
  graph = shard_live_nodes(std::move(graph), partition, rank, false);
  use_kv_cache(graph, partition.layout());
  if (kept) write_kept(graph, *kept);
  Program program = stage_forward_graph(graph, partition, rank);
  for (const Stage& stage : program.stages) {
    std::ranges::copy(caches_of(stage.graph), std::back_inserter(program.caches));
  }
  return program;
}

std::string Program::str() const {
  std::string text;
  for (const auto& [title, graph] : graphs_of(*this)) {
    if (!graph->nodes().empty()) text += fmt::format("// {}\n{}\n", title, graph->str());
  }
  return text;
}

std::map<std::string, int> Program::collectives() const {
  std::map<std::string, int> counts;
  for (const auto& [title, graph] : graphs_of(*this)) {
    for (const Node& node : graph->nodes()) {
      if (const auto* op = node.as<ops::Collective>()) {
        ++counts[fmt::format("{} {}", op->name(), op->groups->label)];
      }
    }
  }
  return counts;
}

}  // namespace treadle
