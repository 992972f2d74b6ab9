#include "batch/attention_layout.h"

#include <algorithm>
#include <unordered_map>

namespace treadle {
namespace {

void keep_last(std::vector<RowRange>& keys, int64_t count) {
  auto first = keys.end();
  while (first != keys.begin() && count > 0) count -= (--first)->length;
  if (count < 0)
    *first = {first->begin - static_cast<int32_t>(count),
              first->length + static_cast<int32_t>(count)};
  keys.erase(keys.begin(), first);
}

}  // namespace

AttentionLayout trim_to_window(AttentionLayout layout, int64_t window) {
  if (window == 0) return layout;
  for (AttentionSegment& segment : layout)
    keep_last(segment.keys, segment.queries.length + window - 1);
  return layout;
}

std::vector<int32_t> last_key_rows(const AttentionLayout& layout, int64_t count) {
  int64_t queries = 0;
  for (const AttentionSegment& segment : layout) queries += segment.queries.length;
  std::vector<int32_t> table(queries * count), path;
  for (const AttentionSegment& segment : trim_to_window(layout, count)) {
    path.assign(segment.queries.length + count - 1 - segment.num_keys(), -1);
    for (RowRange range : segment.keys) {
      for (int32_t row = range.begin; row < range.end(); ++row) path.push_back(row);
    }
    for (int32_t i = 0; i < segment.queries.length; ++i) {
      std::copy_n(path.begin() + i, count, table.begin() + (segment.queries.begin + i) * count);
    }
  }
  return table;
}

int32_t count_single_queries(const AttentionLayout& layout) {
  int32_t count = 0;
  while (count < std::ssize(layout) && layout[count].queries == RowRange{count, 1}) ++count;
  return count;
}

std::vector<int32_t> parents_of(const AttentionLayout& layout) {
  std::unordered_map<int32_t, int32_t> by_last_row;
  std::vector<int32_t> parents;
  for (const AttentionSegment& segment : layout) {
    std::vector<RowRange> keys = segment.keys;
    keep_last(keys, segment.queries.length + 1);
    const bool is_root = segment.num_keys() == segment.queries.length;
    parents.push_back(is_root ? -1 : by_last_row.at(keys[0].begin));
    by_last_row.try_emplace(segment.queries.end() - 1, static_cast<int32_t>(parents.size()) - 1);
  }
  return parents;
}

}  // namespace treadle
