#include "plan/layer_prices.h"

#include <cmath>

#include "ops/sources.h"
#include "schedule/dependencies.h"
#include "schedule/simulator.h"

namespace treadle {
namespace {

constexpr int kRoundsSimulated = 4;

}  // namespace

LayerPrices::LayerPrices(const ModelDefinition& model, const Partition& partition,
                         const Graph& graph, const MicroBatches& batches, const Hardware& hardware)
    : mesh_(partition.mesh()),
      hardware_(hardware),
      micro_batches_(batches.count),
      layers_(model.num_layers),
      prices_(model.num_layers + 1 - Scope::kEmbedding),
      boundary_bytes_(batches.mean.tokens / mesh_.cp * model.graph.type(model.hidden).width() *
                      dtype_bytes(model.graph.type(model.hidden).dtype())) {
  const PricedGraph priced(graph, batches.mean.sizes(mesh_.cp), hardware);
  const double fullness = batches.fullest.tokens / batches.mean.tokens;
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<bool> read_backward(graph.num_values()), read_late(graph.num_values());
  std::vector<bool> accumulated(graph.num_values());
  double kept = 0;
  for (size_t i = nodes.size(); i-- > 0;) {
    const Node& node = nodes[i];
    Price& price = of(node.scope.layer);
    Pass pass = node.scope.phase == Phase::forward ? Pass::forward : Pass::backward;
    if (node.outputs.size() == 1 && accumulated[node.outputs[0].id]) pass = Pass::weights;
    price.seconds[static_cast<size_t>(pass)] += priced.cost(i).seconds();
    if (node.op->accumulates_gradient()) accumulated[node.inputs[0].id] = true;
    if (pass != Pass::forward) {
      for (Value output : node.outputs) {
        if (read_late[output.id]) price.deferred_bytes += fullness * priced.own_bytes(output);
      }
      for (Value input : node.inputs) {
        read_backward[input.id] = true;
        if (pass == Pass::weights) read_late[input.id] = true;
      }
      continue;
    }
    for (Value output : node.outputs) {
      const double bytes = read_backward[output.id] ? fullness * priced.own_bytes(output) : 0;
      price.kept_bytes += bytes;
      kept += bytes;
    }
  }
  working_bytes_ = std::max(0.0, fullness * priced.peak_bytes(0, nodes.size()) - kept);

  std::map<std::string_view, double> bytes;
  for (const ParameterSpec& parameter : model.parameters) {
    bytes[parameter.name] = parameter_memory(parameter, partition, 0, true).tensors();
  }
  for (const Node& node : model.graph.nodes()) {
    const auto* parameter = node.as<ops::Parameter>();
    if (parameter) of(node.scope.layer).state_bytes += bytes.at(parameter->key);
  }
}

double LayerPrices::least_seconds(int ranks) const {
  double sum = 0;
  for (const Price& price : prices_) sum += price.total_seconds();
  return micro_batches_ * sum / ranks;
}

std::optional<PipelineEstimate> LayerPrices::estimate(const Pipeline& pipeline) const {
  for (double memory_share : {0.0, 0.5, 1.0}) {
    PipelineEstimate estimate = simulate(pipeline, memory_share);
    if (estimate.peak_bytes <= hardware_.memory_bytes) return estimate;
    if (estimate.mean_bytes > hardware_.memory_bytes) break;
  }
  return std::nullopt;
}

PipelineEstimate LayerPrices::simulate(const Pipeline& pipeline, double memory_share) const {
  double bytes = 0;
  for (const Price& price : prices_) bytes += price.state_bytes;
  const double seconds = least_seconds(1) / micro_batches_;
  const auto weigh = [&](int scope) {
    const Price& price = prices_[scope - Scope::kEmbedding];
    return std::lerp(price.total_seconds() / seconds, price.state_bytes / bytes, memory_share);
  };
  StageCosts costs{.embedding = weigh(Scope::kEmbedding),
                   .prediction_layer = weigh(layers_),
                   .head = weigh(Scope::kFinalNorm) + weigh(Scope::kHead)};
  for (int layer = 0; layer < layers_; ++layer) costs.layers.push_back(weigh(layer));
  PipelineEstimate estimate{balance_stages(costs, pipeline)};

  std::vector<Price> stages(pipeline.stages());
  std::vector<Price> ranks(pipeline.ranks());
  for (int scope = Scope::kEmbedding; scope <= layers_; ++scope) {
    const Price& price = prices_[scope - Scope::kEmbedding];
    const int stage = stage_of({scope}, estimate.layout);
    for (size_t pass = 0; pass < price.seconds.size(); ++pass) {
      stages[stage].seconds[pass] += price.seconds[pass];
      ranks[pipeline.rank_of(stage)].seconds[pass] += price.seconds[pass];
    }
    stages[stage].kept_bytes += price.kept_bytes;
    stages[stage].deferred_bytes += price.deferred_bytes;
    ranks[pipeline.rank_of(stage)].state_bytes += price.state_bytes;
  }
  Mesh mesh = mesh_;
  mesh.pp = pipeline.ranks();
  // Once a pipeline is full, its busiest rank sets the pace.
  const int simulated = std::min(micro_batches_, kRoundsSimulated * pipeline.ranks());
  const double busiest = std::ranges::max(ranks, {}, &Price::total_seconds).total_seconds();
  const std::vector<Actions> lists = training_actions(pipeline, simulated);
  const SimulatedStep step = simulate_step(
      pipeline, lists, simulated,
      {[&](Pass pass, int stage, int) { return stages[stage].seconds[static_cast<size_t>(pass)]; },
       {},
       [&](Pass, int, int) { return transfer_seconds(boundary_bytes_, mesh, hardware_); }});
  estimate.seconds = step.time + (micro_batches_ - simulated) * busiest;
  for (int place = 0; place < pipeline.ranks(); ++place) {
    double held = 0, most = 0;
    for (const Action& action : lists[place]) {
      if (action.kind != ActionKind::compute) continue;
      const Price& stage = stages[action.stage];
      const double deferred = pipeline.splits_backward() ? stage.deferred_bytes : 0;
      if (action.pass == Pass::forward) held += stage.kept_bytes;
      if (action.pass == Pass::backward) held += deferred;
      most = std::max(most, held);
      if (action.pass == last_pass(pipeline, StepKind::training))
        held -= stage.kept_bytes + deferred;
    }
    const Memory memory{.weights = ranks[place].state_bytes, .activations = most + working_bytes_};
    estimate.peak_bytes = std::max(estimate.peak_bytes, memory.total(hardware_));
    estimate.mean_bytes += memory.total(hardware_) / pipeline.ranks();
  }
  return estimate;
}

}  // namespace treadle
