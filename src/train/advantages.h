// From rewards to advantages.
#pragma once

#include <span>

#include "batch/rows.h"

namespace treadle {

// What divides a reward's distance from its group's mean: the deviation in the group, the one in
// the whole batch, or nothing.
// `by_function` is TRL's normalize_then_sum: each function's values are standardised in their group
// before they are added, and the sums then in the batch.
enum class RewardScale { group, batch, none, by_function };

// One function's value for each completion, group after group; none where it skipped one.
using Scores = std::vector<std::optional<double>>;

struct RewardStats {
  std::vector<Scores> rewards;  // The weighted sum, by group.
  std::optional<double> mean;
  std::optional<double> std;  // The mean of the groups' deviations.
  double zero_std_share = 0;  // Of the groups, those whose advantages are all zero.
  Scores function_means;
};

// Sets A = (R - group mean) / (deviation + 1e-4), with the sample deviation. A completion that
// every function skipped leaves the statistics and gets 0. A group whose rewards are equal but for
// rounding gets exactly 0. `weights` may be empty for all ones.
RewardStats assign_advantages(std::span<Group> groups, std::span<const Scores> scores,
                              std::span<const double> weights = {},
                              RewardScale scale = RewardScale::group);

// Gives each completion its advantage by token: 0 where the sampler's entropy is not among the top
// `share` of all the sampled tokens'. With `skips_truncated`, completions that were cut off do not
// count among those.
void keep_top_entropy(std::span<Group> groups, double share, bool skips_truncated);

}  // namespace treadle
