#include "objectives/samples.h"

#include <algorithm>

namespace treadle {

LossInputs sample_inputs(
    std::span<const Group> groups, bool masks_truncated,
    const std::function<void(const Group&, const Completion&, Sequence&)>& describe) {
  LossInputs in{
      sequences_of(groups, /*heeds_masks=*/true), {{kLoss, 0}, {"entropy", 0}}, {{"entropy", 0}}};
  auto next = in.sequences.begin();
  for (const Group& group : groups) {
    for (const Completion& completion : group.completions) {
      Sequence& own = *next++;
      if (masks_truncated && completion.finish_reason == FinishReason::length)
        std::ranges::fill(own.labels, kMasked);
      describe(group, completion, own);
      if (completion.entropy.size() != completion.ids.size()) continue;
      for (float entropy : own.at_targets(completion.entropy)) {
        in.sums["entropy"] += entropy;
        in.counts["entropy"] += 1;
      }
    }
  }
  return in;
}

}  // namespace treadle
