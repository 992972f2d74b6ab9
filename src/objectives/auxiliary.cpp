#include "objectives/auxiliary.h"

#include "batch/symbols.h"
#include "models/heads.h"
#include "ops/losses.h"

namespace treadle {
namespace {

constexpr const char* kIndexerLoss = "indexer_loss";
constexpr const char* kBalanceLoss = "balance_loss";

Value add_auxiliary_loss(Graph& graph, const ModelDefinition& model, const std::string& name) {
  if (name == kMtpLoss) {
    const Value logprobs = add_logprobs(graph, model, model.second_hidden, 1, kSecond);
    return graph.add(ops::CrossEntropy(),
                     {logprobs, graph.add(ops::Fill(graph.type(logprobs), 1))});
  }
  Value sum;
  for (Value loss : name == kIndexerLoss ? model.indexer_losses : model.balance_losses) {
    sum = sum ? graph.add(ops::Add(), {sum, loss}) : loss;
  }
  return sum;
}

}  // namespace

Objective with_losses(Graph graph, const ModelDefinition& model, Value loss) {
  graph.results()["loss"] = loss;
  std::vector<std::string> names;
  for (const auto& [name, weight] : auxiliary_weights(model)) {
    graph.results()[name] = add_auxiliary_loss(graph, model, name);
    names.push_back(name);
  }
  graph.results().insert(model.expert_counts.begin(), model.expert_counts.end());
  return {std::move(graph), std::move(names)};
}

std::map<std::string, double> auxiliary_weights(const ModelDefinition& model) {
  std::map<std::string, double> weights = {{kMtpLoss, model.auxiliary.mtp_loss_weight},
                                           {kIndexerLoss, model.auxiliary.indexer_loss_weight},
                                           {kBalanceLoss, model.auxiliary.balance_loss_weight}};
  std::erase_if(weights, [](const auto& entry) { return entry.second == 0; });
  return weights;
}

}  // namespace treadle
