#include "train/logprob_gap.h"

#include <cmath>

namespace treadle {

void LogProbGap::record(const Sequence& sequence, int64_t target, float logprob) {
  const double gap = std::abs(logprob - sequence.inputs.at("old")[target]);
  sum_ += gap;
  count_ += 1;
  largest_ = std::max(largest_, gap);
}

std::optional<LogProbGap::Summary> LogProbGap::finish(const RankPlacement& placement) const {
  const Tensor totals =
      placement.reduce(to_tensor(std::vector{sum_, count_}), "summing the log-prob gaps");
  const double sum = totals[0].item<double>(), count = totals[1].item<double>();
  if (count == 0) return std::nullopt;
  const Tensor largest = at::full({1}, largest_, at::kDouble);
  placement.reduce(largest, "finding the largest log-prob gap", Reducer::max);
  return Summary{std::isnan(sum) ? NAN : largest.item<double>(), sum / count};
}

}  // namespace treadle
