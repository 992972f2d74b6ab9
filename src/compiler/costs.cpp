#include "compiler/costs.h"

#include "batch/symbols.h"

namespace treadle {
namespace {

// What moving one element costs, as arithmetic. The embedding does nothing else.
constexpr double kMoveCost = 32;

int64_t pairs_in(int64_t length) { return length * (length + 1) / 2; }

std::map<int, double> flops_by_scope(const ModelDefinition& model, int64_t length, int64_t pairs) {
  const Sizes sizes = {{symbols::kTokens, length},
                       {symbols::kKeys, length},
                       {symbols::kMembers, length},
                       {symbols::kPairs, pairs}};
  std::map<int, double> flops;
  for (const Node& node : model.graph.nodes()) {
    flops[node.scope.layer] += node.op->flops(model.graph.types(node.inputs), sizes);
  }
  return flops;
}

double total(const std::map<int, double>& flops) {
  double sum = 0;
  for (const auto& [scope, own] : flops) sum += own;
  return sum;
}

double flops_per_target(const ModelDefinition& model) {
  const double heads = model.auxiliary.mtp_loss_weight > 0 ? 2 : 1;
  return 2 * heads * element_count(model.graph.type(model.head).shape({}));
}

}  // namespace

StageCosts estimate_stage_costs(const ModelDefinition& model, int64_t length, double target_share) {
  std::map<int, double> flops = flops_by_scope(model, length, pairs_in(length));
  StageCosts costs{.embedding = kMoveCost * length * model.graph.type(model.hidden).width(),
                   .prediction_layer = flops[model.num_layers],
                   .head = flops_per_target(model) * length * target_share};
  for (int layer = 0; layer < model.num_layers; ++layer) costs.layers.push_back(flops[layer]);
  return costs;
}

TokenCosts estimate_token_costs(const ModelDefinition& model, int64_t length) {
  const double alone = total(flops_by_scope(model, length, 0));
  const double all = total(flops_by_scope(model, length, pairs_in(length)));
  return {alone / length, (all - alone) / pairs_in(length), flops_per_target(model)};
}

}  // namespace treadle
