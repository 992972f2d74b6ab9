// Cuts an attention layout into the pieces that the kernels take one at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "batch/attention_layout.h"

namespace treadle::cpu {

// Consecutive queries of one segment.
struct QueryRun {
  const AttentionSegment* segment = nullptr;
  RowRange queries;
  int32_t first_keys = 0;  // How many keys the first query sees; each later one sees one more.
  int32_t window = 0;      // If not 0, of those keys each sees only the last so many.

  int32_t last_keys() const { return first_keys + queries.length - 1; }
  // The position of the first key that a query sees.
  int32_t start(int32_t query = 0) const {
    return window == 0 ? 0 : std::max(first_keys + query - window, 0);
  }
  int64_t pairs() const { return int64_t{queries.length} * (last_keys() - start()); }
};

// Runs whose first `shared_keys` keys are the same rows, which are then read once for all.
struct QueryBlock {
  std::span<const QueryRun> runs;
  int32_t queries = 0;
  int32_t shared_keys = 0;
};

// Replaces `runs` with the layout's queries in order, at most `max_queries` to a run.
void cut_into_runs(std::span<const AttentionSegment> layout, int64_t max_queries,
                   std::vector<QueryRun>& runs, int32_t window = 0);

// Replaces `blocks` with `runs` in order, siblings together, at most `max_queries` to a block.
void join_siblings(std::span<const QueryRun> runs, int64_t max_queries,
                   std::vector<QueryBlock>& blocks);

// The shortest range of rows that holds every key that the runs see. There must be a run.
RowRange covered_keys(std::span<const QueryRun> runs);

// Walks through a segment's key rows in order of position.
class KeyCursor {
 public:
  KeyCursor(const AttentionSegment& segment, int32_t position)
      : range_(segment.keys.data()), offset_(position) {}

  // The next rows: at least one, at most `max_length`. A key must be left.
  RowRange next(int32_t max_length) {
    for (; offset_ >= range_->length; ++range_) offset_ -= range_->length;
    const int32_t left = range_->length - offset_;
    const RowRange rows{range_->begin + offset_, left < max_length ? left : max_length};
    offset_ += rows.length;
    return rows;
  }

 private:
  const RowRange* range_;
  int32_t offset_;
};

// Calls body(rows) for the keys of `segment` at positions [begin, end), in order.
template <class Body>
void for_each_key_range(const AttentionSegment& segment, int32_t begin, int32_t end,
                        const Body& body) {
  for (KeyCursor cursor(segment, begin); begin < end;) {
    const RowRange rows = cursor.next(end - begin);
    body(rows);
    begin += rows.length;
  }
}

}  // namespace treadle::cpu
