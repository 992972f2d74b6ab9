#include "train/advantages.h"

#include <algorithm>
#include <cmath>

#include "base/settings.h"

namespace treadle {
namespace {

constexpr double kDeviationFloor = 1e-4;
// Sums of the same terms in another order differ by about this much, relative to their size.
constexpr double kRounding = 1e-14;

struct Moments {
  std::optional<double> mean;
  double deviation = 0;
};

Moments moments(const Scores& values) {
  double count = 0, sum = 0, largest = 0, squares = 0;
  for (const auto& value : values) {
    if (!value) continue;
    count += 1;
    sum += *value;
    largest = std::max(largest, std::abs(*value));
  }
  if (count == 0) return {};
  const double mean = sum / count;
  for (const auto& value : values) squares += value ? (*value - mean) * (*value - mean) : 0;
  const double deviation = count > 1 ? std::sqrt(squares / (count - 1)) : 0;
  return {mean, deviation > kRounding * count * largest ? deviation : 0};
}

Scores weighted_sum(std::span<const Scores> scores, std::span<const double> weights, size_t count) {
  if (!weights.empty() && weights.size() != scores.size()) {
    throw InputError("there are {} reward weights for {} functions", weights.size(), scores.size());
  }
  Scores sums(count);
  for (size_t f = 0; f < scores.size(); ++f) {
    if (scores[f].size() != count) {
      throw InputError("reward function {} gave {} values for {} completions", f, scores[f].size(),
                       count);
    }
    for (size_t i = 0; i < count; ++i) {
      const std::optional<double> score = scores[f][i];
      if (!score) continue;
      const double sum = sums[i].value_or(0) + (weights.empty() ? 1 : weights[f]) * *score;
      if (!std::isfinite(sum * sum)) {
        throw InputError("reward function {} gave {} for completion {}", f, *score, i);
      }
      sums[i] = sum;
    }
  }
  return sums;
}

// Calls visit(group, its part of `values`).
template <typename Visit>
void for_each_group(std::span<Group> groups, const Scores& values, Visit visit) {
  auto next = values.begin();
  for (Group& group : groups) {
    visit(group, Scores(next, next + std::ssize(group.completions)));
    next += std::ssize(group.completions);
  }
}

// Each value's distance from its group's mean, over `divisor` or else the group's deviation.
Scores centered(std::span<Group> groups, const Scores& values, std::optional<double> divisor) {
  Scores result;
  for_each_group(groups, values, [&](const Group&, const Scores& own) {
    const auto [mean, deviation] = moments(own);
    for (std::optional<double> value : own) {
      if (value && mean)
        value =
            deviation > 0 ? (*value - *mean) / divisor.value_or(deviation + kDeviationFloor) : 0;
      result.push_back(value);
    }
  });
  return result;
}

}  // namespace

RewardStats assign_advantages(std::span<Group> groups, std::span<const Scores> scores,
                              std::span<const double> weights, RewardScale scale) {
  size_t count = 0;
  for (const Group& group : groups) count += group.completions.size();
  const Scores all = weighted_sum(scores, weights, count);
  Scores summed = all;
  if (scale == RewardScale::by_function) {
    std::vector<Scores> standardised;
    for (const Scores& own : scores) standardised.push_back(centered(groups, own, std::nullopt));
    summed = weighted_sum(standardised, weights, count);
  }
  std::optional<double> divisor;
  if (scale != RewardScale::group)
    divisor = scale == RewardScale::none ? 1 : moments(summed).deviation + kDeviationFloor;

  int64_t idle = 0;
  for_each_group(groups, centered(groups, summed, divisor), [&](Group& group, const Scores& own) {
    for (size_t i = 0; i < own.size(); ++i) {
      group.completions[i].advantage = own[i].value_or(0);
      group.completions[i].advantages.clear();
    }
    idle += std::ranges::count(group.completions, 0.0, &Completion::advantage) == std::ssize(own);
  });

  RewardStats stats{.mean = moments(all).mean};
  for (const Scores& function : scores) stats.function_means.push_back(moments(function).mean);
  Scores deviations;
  for_each_group(groups, all, [&](const Group&, const Scores& rewards) {
    stats.rewards.push_back(rewards);
    if (const Moments own = moments(rewards); own.mean) deviations.emplace_back(own.deviation);
  });
  stats.std = moments(deviations).mean;
  if (!groups.empty()) stats.zero_std_share = static_cast<double>(idle) / std::ssize(groups);
  return stats;
}

void keep_top_entropy(std::span<Group> groups, double share, bool skips_truncated) {
  require_setting(share >= 0 && share <= 1, "top_entropy_quantile", share, "from 0 to 1");
  std::vector<float> all;
  for (const Group& group : groups) {
    for (const Completion& own : group.completions) {
      if (own.entropy.size() != own.ids.size() ||
          (!own.mask.empty() && own.mask.size() != own.ids.size())) {
        throw InputError("a completion lacks the sampler's entropy, or a mask, for each token");
      }
      if (skips_truncated && own.finish_reason == FinishReason::length) continue;
      for (size_t i = 0; i < own.ids.size(); ++i) {
        if (own.is_sampled(i) && !std::isnan(own.entropy[i])) all.push_back(own.entropy[i]);
      }
    }
  }
  if (all.empty()) return;
  // The least value that is not below the quantile, which may lie between two.
  const auto least =
      all.begin() +
      static_cast<int64_t>(std::ceil((1 - share) * static_cast<double>(all.size() - 1) - 1e-9));
  std::ranges::nth_element(all, least);
  for (Group& group : groups) {
    for (Completion& own : group.completions) {
      own.advantages.clear();
      for (float entropy : own.entropy)
        own.advantages.push_back(entropy >= *least ? static_cast<float>(own.advantage) : 0);
    }
  }
}

}  // namespace treadle
