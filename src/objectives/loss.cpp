#include "objectives/loss.h"

#include "objectives/auxiliary.h"

namespace treadle {

LossGraph loss_graph(const ModelDefinition& model, const Loss& loss) {
  return std::visit([&](const auto& own) { return own.graph(model); }, loss);
}

LossGraph training_graph(const ModelDefinition& model, const Loss& loss) {
  LossGraph graph = loss_graph(model, loss);
  add_auxiliary_losses(graph, model);
  return graph;
}

Objective objective_of(LossGraph loss) {
  Objective objective{std::move(loss.graph)};
  for (const auto& [name, weight] : loss.terms) objective.scaled_losses.push_back(name);
  return objective;
}

}  // namespace treadle
