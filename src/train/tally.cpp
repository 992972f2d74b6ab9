#include "train/tally.h"

namespace treadle {

void Tally::count(const LossInputs& inputs) {
  for (const auto& [name, count] : inputs.counts) {
    counts_[name] += count;
    inputs.sums.contains(name) ? known_[name] += inputs.sums.at(name) : recorded_[name];
  }
  for (const Sequence& sequence : inputs.sequences) {
    stats_.tokens += std::ssize(sequence.ids);
    stats_.target_tokens += sequence.targets();
  }
}

void Tally::record(const RankBatch& batch, const TensorMap& results) {
  if (results.contains(kLoss)) stats_.computed_tokens += std::ssize(batch.rows());
  for (auto& [name, sum] : recorded_) {
    if (results.contains(name)) sum += results.at(name).sum(at::kDouble).item<double>();
  }
}

double Tally::divisor(const std::string& name) const {
  return counts_.contains(name) ? std::max(counts_.at(name), 1.0) : 1;
}

LossStats Tally::finish(const RankPlacement& placement,
                        const std::map<std::string, double>& term_weights) const {
  std::vector<double> own = {static_cast<double>(stats_.computed_tokens)};
  for (const auto& [name, sum] : recorded_) own.push_back(sum);
  const Tensor list = placement.reduce(to_tensor(own), "summing the step's metrics");
  const double* next = list.data_ptr<double>();

  LossStats stats = stats_;
  stats.computed_tokens = static_cast<int64_t>(*next++);
  if (stats.target_tokens == 0) return stats;
  std::map<std::string, double> sums = known_;
  for (const auto& [name, sum] : recorded_) sums[name] = *next++;
  for (const auto& [name, sum] : sums) {
    const double mean = sum / divisor(name);
    if (name == kLoss) {
      stats.loss += mean;
    } else if (term_weights.contains(name)) {
      stats.loss += term_weights.at(name) * mean;
      stats.terms[name] = mean;
    } else if (counts_.at(name) > 0) {
      stats.metrics[name] = mean;
    }
  }
  return stats;
}

}  // namespace treadle
