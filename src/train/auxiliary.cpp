#include "train/auxiliary.h"

#include "batch/symbols.h"
#include "engine/score.h"
#include "objectives/auxiliary.h"

namespace treadle {

void AuxiliaryStep::count(std::span<const Tree> trees) {
  const int64_t targets = count_targets(trees);
  targets_ += targets;
  second_targets_ += targets;
  for (const Tree& tree : trees) {
    for (const Branch& branch : tree.branches) {
      second_targets_ -=
          tree.trunk.size() == 1 && !branch.labels.empty() && branch.labels[0] != kMasked;
    }
  }
}

double AuxiliaryStep::count_for(const std::string& loss) const {
  return std::max<double>(1, loss == kMtpLoss ? second_targets_ : targets_);
}

void AuxiliaryStep::feed(const ModelDefinition& model, RankBatch& batch, double divisor) const {
  const MicroBatch& whole = batch.whole;
  Feed& feed = batch.feed;
  batch.feed_by_row(inputs::kNextTokens, whole.next_tokens);
  batch.feed_by_row(inputs::kMultiplicity, whole.multiplicity);
  batch.feed_targets(whole.second_targets, kSecond);
  feed.inputs[inputs::kMemberRows] = to_tensor(whole.member_rows);
  feed.inputs[inputs::kMemberSequences] = to_tensor(whole.member_sequences);
  feed.sizes[symbols::kMembers] = std::ssize(whole.member_rows);
  for (const auto& [name, weight] : auxiliary_weights(model)) {
    feed.inputs[name + ".scale"] = at::full({}, weight * divisor / count_for(name), at::kFloat);
  }
}

void AuxiliaryStep::record(const ModelDefinition& model, const TensorMap& results) {
  for (const auto& [name, weight] : auxiliary_weights(model)) {
    if (results.contains(name)) sums_[name] += results.at(name).item<double>();
  }
  for (const auto& [bias, value] : model.expert_counts) {
    if (!results.contains(bias)) continue;
    Tensor& total = expert_counts_[bias];
    total = total.defined() ? total + results.at(bias) : results.at(bias).clone();
  }
}

void AuxiliaryStep::sum_over_ranks(const Model& model) {
  const ModelDefinition& definition = model.definition();
  std::vector<double> losses;
  for (const auto& [name, weight] : auxiliary_weights(definition)) losses.push_back(sums_[name]);
  std::vector<Tensor> lists = {to_tensor(losses)};
  for (const auto& [bias, value] : definition.expert_counts) {
    Tensor& counts = expert_counts_[bias];
    if (!counts.defined()) counts = at::zeros({definition.graph.type(value).width()}, at::kDouble);
    lists.push_back(counts);
  }
  const Tensor all = model.placement().reduce(at::cat(lists), "summing the auxiliary losses");
  int64_t next = 0;
  for (auto& [name, sum] : sums_) sum = all[next++].item<double>();
  for (auto& [bias, counts] : expert_counts_) {
    counts = all.narrow(0, next, counts.numel());
    next += counts.numel();
  }
}

std::map<std::string, double> AuxiliaryStep::losses() const {
  std::map<std::string, double> means;
  for (const auto& [name, sum] : sums_) means[name] = sum / count_for(name);
  return means;
}

double AuxiliaryStep::weighted_loss(const ModelDefinition& model) const {
  double total = 0;
  for (const auto& [name, loss] : losses()) total += auxiliary_weights(model).at(name) * loss;
  return total;
}

void AuxiliaryStep::update_router_biases(const Model& model) const {
  for (const auto& [bias, counts] : expert_counts_) {
    if (!model.weights().contains(bias)) continue;
    const Tensor shortfall = counts.sum() - counts * counts.size(0);
    model.weights().at(bias).add_(to_device(shortfall.sign().to(at::kFloat), model.device()),
                                  model.definition().auxiliary.router_bias_rate);
  }
}

}  // namespace treadle
