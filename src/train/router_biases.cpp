#include "train/router_biases.h"

namespace treadle {

void RouterBiases::record(const ModelDefinition& model, const TensorMap& results) {
  for (const auto& [bias, value] : model.expert_counts) {
    if (!results.contains(bias)) continue;
    Tensor& total = counts_[bias];
    total = total.defined() ? total + results.at(bias) : results.at(bias).clone();
  }
}

void RouterBiases::update(const Model& model) const {
  const ModelDefinition& definition = model.definition();
  std::vector<Tensor> lists;
  lists.reserve(definition.expert_counts.size());
  for (const auto& [bias, value] : definition.expert_counts) {
    lists.push_back(counts_.contains(bias)
                        ? counts_.at(bias).to(at::kDouble)
                        : at::zeros({definition.graph.type(value).width()}, at::kDouble));
  }
  if (lists.empty()) return;
  const Tensor all = model.placement().reduce(at::cat(lists), "summing the experts' counts");
  int64_t next = 0;
  for (const auto& [bias, value] : definition.expert_counts) {
    const Tensor counts = all.narrow(0, next, definition.graph.type(value).width());
    next += counts.numel();
    if (!model.weights().contains(bias)) continue;
    const Tensor shortfall = counts.sum() - counts * counts.size(0);
    model.weights().at(bias).add_(to_device(shortfall.sign().to(at::kFloat), model.device()),
                                  definition.auxiliary.router_bias_rate);
  }
}

}  // namespace treadle
