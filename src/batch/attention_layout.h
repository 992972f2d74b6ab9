// Which keys each query sees, in the one form that training and decoding share.
#pragma once

#include <cstdint>
#include <vector>

namespace treadle {

// The rows [begin, begin + length) of a tensor.
struct RowRange {
  int32_t begin = 0;
  int32_t length = 0;

  int32_t end() const { return begin + length; }
  bool operator==(const RowRange&) const = default;
};

// Consecutive tokens of one sequence. `keys` lists the key rows of that sequence from position 0
// through the last query, in order of position: ancestors and then the segment itself in training,
// cache pages in decoding. With n keys in all, query i is at position n - queries.length + i and
// sees the keys up to its own. For a layer with a window, the keys that no query sees may be left
// off the front.
struct AttentionSegment {
  RowRange queries;
  std::vector<RowRange> keys;

  int32_t num_keys() const {
    int32_t total = 0;
    for (const RowRange& range : keys) total += range.length;
    return total;
  }
};

// Every query row lies in exactly one segment. Siblings are adjacent and begin with equal ranges.
using AttentionLayout = std::vector<AttentionSegment>;

// Without the keys that lie before the window of each segment's first query. 0 is no window.
AttentionLayout trim_to_window(AttentionLayout layout, int64_t window);

// [queries, count]: the last key rows that each query sees, its own last, and -1 before the first.
std::vector<int32_t> last_key_rows(const AttentionLayout& layout, int64_t count);

// How many segments, from the first on, have one query each: the steps of decoding in a pass.
int32_t count_single_queries(const AttentionLayout& layout);

// For each segment, the one that it continues, or -1. Keys and queries must be the same rows.
std::vector<int32_t> parents_of(const AttentionLayout& layout);

}  // namespace treadle
