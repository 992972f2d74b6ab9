#include "objectives/auxiliary.h"

#include "batch/symbols.h"
#include "models/heads.h"
#include "ops/losses.h"

namespace treadle {
namespace {

constexpr const char* kMtpLoss = "mtp_loss";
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

std::map<std::string, double> auxiliary_weights(const ModelDefinition& model) {
  std::map<std::string, double> weights = {{kMtpLoss, model.auxiliary.mtp_loss_weight},
                                           {kIndexerLoss, model.auxiliary.indexer_loss_weight},
                                           {kBalanceLoss, model.auxiliary.balance_loss_weight}};
  std::erase_if(weights, [](const auto& entry) { return entry.second == 0; });
  return weights;
}

}  // namespace

void add_auxiliary_losses(LossGraph& loss, const ModelDefinition& model) {
  for (const auto& [name, weight] : auxiliary_weights(model)) {
    loss.graph.results()[name] = add_auxiliary_loss(loss.graph, model, name);
    loss.terms[name] = weight;
  }
  loss.graph.results().insert(model.expert_counts.begin(), model.expert_counts.end());
}

void count_auxiliary_losses(LossInputs& inputs, const ModelDefinition& model) {
  for (const auto& [name, weight] : auxiliary_weights(model)) {
    double& count = inputs.counts[name];
    for (const Sequence& sequence : inputs.sequences) {
      const bool lacks_first =
          name == kMtpLoss && sequence.labels.size() > 1 && sequence.labels[1] != kMasked;
      count += static_cast<double>(sequence.targets() - lacks_first);
    }
  }
}

}  // namespace treadle
