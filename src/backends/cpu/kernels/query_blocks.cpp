#include "backends/cpu/kernels/query_blocks.h"

#include <algorithm>
#include <limits>

namespace treadle::cpu {
namespace {

// The number of leading keys that both runs reach in the same rows.
int32_t common_keys(const QueryRun& a, const QueryRun& b) {
  const std::vector<RowRange>&left = a.segment->keys, &right = b.segment->keys;
  int32_t count = 0;
  for (size_t i = 0; i < std::min(left.size(), right.size()) && left[i] == right[i]; ++i) {
    count += left[i].length;
  }
  return std::min({count, a.last_keys(), b.last_keys()});
}

}  // namespace

void cut_into_runs(std::span<const AttentionSegment> layout, int64_t max_queries,
                   std::vector<QueryRun>& runs, int32_t window) {
  runs.clear();
  for (const AttentionSegment& segment : layout) {
    const int32_t queries = segment.queries.length, earlier_keys = segment.num_keys() - queries;
    for (int32_t done = 0; done < queries;) {
      const auto length = static_cast<int32_t>(std::min<int64_t>(max_queries, queries - done));
      runs.push_back(
          {&segment, {segment.queries.begin + done, length}, earlier_keys + done + 1, window});
      done += length;
    }
  }
}

void join_siblings(std::span<const QueryRun> runs, int64_t max_queries,
                   std::vector<QueryBlock>& blocks) {
  blocks.clear();
  for (const QueryRun& run : runs) {
    if (!blocks.empty() && blocks.back().queries + run.queries.length <= max_queries) {
      QueryBlock& block = blocks.back();
      const int32_t common = common_keys(block.runs.front(), run);
      // A cousin, which shares less than the siblings so far, starts a block of its own.
      // With a window, the scores of a run that sees none of the shared keys would lie far apart.
      if (common > std::max(block.runs.front().start(), run.start()) &&
          common >= block.shared_keys) {
        if (block.runs.size() == 1) block.shared_keys = common;
        block.runs = {block.runs.data(), block.runs.size() + 1};
        block.queries += run.queries.length;
        continue;
      }
    }
    blocks.push_back({{&run, 1}, run.queries.length, 0});
  }
}

RowRange covered_keys(std::span<const QueryRun> runs) {
  int32_t begin = std::numeric_limits<int32_t>::max(), end = 0;
  for (const QueryRun& run : runs) {
    for_each_key_range(*run.segment, run.start(), run.last_keys(), [&](RowRange keys) {
      begin = std::min(begin, keys.begin);
      end = std::max(end, keys.end());
    });
  }
  return {begin, end - begin};
}

}  // namespace treadle::cpu
