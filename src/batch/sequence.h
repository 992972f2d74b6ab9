// The one form in which every kind of row is packed, scored and trained on.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "batch/rows.h"

namespace treadle {

// Where a sequence finds its tokens' choices of experts among those that a sampler recorded.
struct RecordedRouting {
  std::shared_ptr<const std::vector<int16_t>> choices;  // Null if there are none.
  int64_t tokens = 0;                                   // That they are for, in all.
  std::vector<RowRange> own;                            // From the sequence's first token on.
};

struct Sequence {
  std::string name;  // For messages, such as "group 3".
  Tokens ids;
  Tokens labels;  // The first is never a target.
  // The loss's inputs by name. Each has equally many numbers for every target.
  std::map<std::string, std::vector<float>> inputs;
  bool has_gradient = true;  // Without one it counts, but need not be computed.
  // That of the weights which gave the input "old".
  std::optional<int64_t> weight_version;
  RecordedRouting routing;

  int64_t targets() const;
  // Of `values`, which has `width` numbers for each of the last ids, those of the targets.
  std::vector<float> at_targets(const std::vector<float>& values, int64_t width = 1) const;
};
using Sequences = std::vector<Sequence>;

// These throw InputError on lists of the wrong length.
Sequence sequence_of(const Example& example, std::string name);
Sequences sequences_of(std::span<const Example> examples);
// One for each completion. With `heeds_masks`, only the sampled tokens are targets.
Sequences sequences_of(std::span<const Group> groups, bool heeds_masks);

// Throws InputError unless the list has an entry for each of `count` tokens, and with `is_finite`
// only finite ones.
void require_one_each(const std::vector<float>& values, size_t count, std::string_view list,
                      const Sequence& owner, bool is_finite = false);

}  // namespace treadle
