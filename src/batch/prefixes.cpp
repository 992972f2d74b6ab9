#include "batch/prefixes.h"

#include <algorithm>

namespace treadle {

Prefixes::Prefixes(std::span<const Sequence> sequences, Coverage coverage)
    : sequences_(sequences), is_whole_(coverage == Coverage::whole) {
  for (const Sequence& sequence : sequences) {
    int64_t last = std::ssize(sequence.labels) - 1;
    while (last > 0 && sequence.labels[last] == kMasked) --last;
    const size_t length = is_whole_ ? sequence.ids.size() : std::max<int64_t>(last, 0);
    fed_.push_back(std::span(sequence.ids).first(length));
  }
}

int64_t Prefixes::shared(int32_t a, int32_t b) const {
  const auto [left, right] = std::ranges::mismatch(fed_[a], fed_[b]);
  const bool are_equal = left == fed_[a].end() && right == fed_[b].end();
  return std::max<int64_t>(left - fed_[a].begin() - (is_whole_ && !are_equal), 0);
}

bool Prefixes::precedes(int32_t a, int32_t b) const {
  return std::ranges::lexicographical_compare(fed_[a], fed_[b]);
}

void Prefixes::sort(std::vector<int32_t>& indices) const {
  std::ranges::stable_sort(indices, [&](int32_t a, int32_t b) { return precedes(a, b); });
}

}  // namespace treadle
