#include "batch/workload.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "batch/symbols.h"

namespace treadle {
namespace {

constexpr double kMaxMicroBatches = 1 << 14;

// What the packer never cuts: a row, or a prompt with as many completions as the budget allows.
struct Subtrees {
  double count = 0;
  ForestSize mean;
  ForestSize largest;
};

Subtrees subtrees_of(const Workload& work, int replicas) {
  const auto triangle = [](double length) { return length * (length + 1) / 2; };
  const double longest = work.longest;
  const ForestSize row{work.mean_length, work.mean_length * (work.weighted_length + 1) / 2,
                       work.mean_length * work.target_share};
  if (work.completions == 0) {
    return {1.0 * work.trees, row, {longest, triangle(longest), longest * work.target_share}};
  }
  const double n = work.completions, length = work.completion_length;
  const double fitting = std::max(1.0, std::floor((work.micro_batch_tokens - row.tokens) / length));
  const double cuts =
      std::min(work.stays_together ? 1 : n,
               std::max(std::ceil(n / fitting), std::ceil(1.0 * replicas / work.trees)));
  const auto group = [&](double prompt, double prompt_pairs, double branches) -> ForestSize {
    return {prompt + branches * length,
            prompt_pairs + branches * (prompt * length + triangle(length)), branches * length};
  };
  return {work.trees * cuts, group(row.tokens, row.pairs, n / cuts),
          group(longest, triangle(longest), std::ceil(n / cuts))};
}

}  // namespace

Sizes ForestSize::sizes(int cp) const {
  const auto own = [&](double count) { return static_cast<int64_t>(std::ceil(count / cp)); };
  Sizes sizes = {{symbols::kShare, own(tokens)},
                 {symbols::kKeys, own(tokens) * cp},
                 {symbols::kMembers, own(tokens) * cp},
                 {symbols::kPairs, own(pairs)}};
  const auto add_rows = [&](const std::string& symbol, double count) {
    sizes[symbol] = own(count);
    sizes[kAll + symbol] = own(count) * cp;
  };
  add_rows(symbols::kTokens, tokens);
  for (const std::string prefix : {"", kSecond}) {
    add_rows(prefix + symbols::kRows, targets);
    add_rows(prefix + symbols::kTargets, targets);
  }
  return sizes;
}

MicroBatches estimate_micro_batches(const Workload& workload, int replicas, int at_least) {
  const Subtrees subtrees = subtrees_of(workload, replicas);
  const double budget = workload.micro_batch_tokens;
  // Subtrees of many lengths fill each other's gaps.
  const bool are_equal = workload.longest == workload.mean_length;
  const double room = budget / subtrees.mean.tokens;
  const double bins =
      std::ceil(subtrees.count / std::max(1.0, are_equal ? std::floor(room) : room));
  const double own = std::ceil(subtrees.count / replicas);
  const double count = std::max(std::ceil(bins / replicas), std::min<double>(at_least, own));
  if (count > kMaxMicroBatches) {
    throw InputError(
        "train.batch_size makes {:.0f} micro-batches for each replica, and a plan takes {:.0f}; "
        "lower it, or raise train.micro_batch_tokens",
        count, kMaxMicroBatches);
  }
  // One replica fills its micro-batches in turn, and several even theirs out.
  const double most = replicas == 1 && at_least == 1 ? own : std::ceil(own / count);
  const ForestSize full = subtrees.mean.times(std::min(most, are_equal ? std::floor(room) : room));
  return {static_cast<int>(count), subtrees.mean.times(own / count),
          full.tokens > subtrees.largest.tokens ? full : subtrees.largest};
}

}  // namespace treadle
