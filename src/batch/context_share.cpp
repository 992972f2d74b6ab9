#include "batch/context_share.h"

#include <algorithm>
#include <numeric>

#include "graph/shard_spec.h"

namespace treadle {
namespace {

// More blocks even out mixed sequences better, and cut the keys into more ranges.
constexpr int kBlocksPerRank = 4;

// Consecutive rows of the forest that one rank has.
struct Run {
  Interval rows;
  int rank = 0;
  int32_t first_own = 0;  // Its place among that rank's rows.
};

// Blocks of equal length go, costliest first, to the lightest rank that has room.
std::vector<Run> deal_blocks(const Forest& forest, int ranks) {
  const int count = kBlocksPerRank * ranks;
  std::vector<Run> blocks;
  std::vector<int64_t> costs;
  for (int i = 0; i < count; ++i) {
    const Interval rows = even_share(std::ssize(forest.tokens), count, i);
    blocks.push_back({rows});
    costs.push_back(std::accumulate(forest.positions.begin() + rows.begin,
                                    forest.positions.begin() + rows.end, rows.size()));
  }
  std::vector<int> order(count), taken(ranks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int block) { return costs[block]; });
  std::vector<int64_t> totals(ranks);
  for (int block : order) {
    const auto rank = static_cast<int>(std::ranges::min_element(totals) - totals.begin());
    blocks[block].rank = rank;
    totals[rank] = ++taken[rank] == kBlocksPerRank ? INT64_MAX : totals[rank] + costs[block];
  }
  return blocks;
}

std::vector<Run> join_blocks(const std::vector<Run>& blocks, std::vector<int32_t>& counts) {
  std::vector<Run> runs;
  for (const Run& block : blocks) {
    if (block.rows.size() == 0) continue;
    if (runs.empty() || runs.back().rank != block.rank) {
      runs.push_back({block.rows, block.rank, counts[block.rank]});
    }
    runs.back().rows.end = block.rows.end;
    counts[block.rank] += static_cast<int32_t>(block.rows.size());
  }
  return runs;
}

// Calls visit(run, the rows of `range` in it, where its rank has them), in order.
template <typename Visit>
void for_each_overlap(const std::vector<Run>& runs, RowRange range, Visit visit) {
  auto run =
      std::ranges::upper_bound(runs, range.begin, {}, [](const Run& r) { return r.rows.end; });
  for (; run != runs.end() && run->rows.begin < range.end(); ++run) {
    const Interval common = run->rows & Interval{range.begin, range.end()};
    visit(*run, common,
          RowRange{static_cast<int32_t>(run->first_own + common.begin - run->rows.begin),
                   static_cast<int32_t>(common.size())});
  }
}

}  // namespace

ContextShare share_context(const Forest& forest, int ranks, int index) {
  std::vector<int32_t> counts(ranks);
  const std::vector<Run> runs = join_blocks(deal_blocks(forest, ranks), counts);
  ContextShare share{.longest = std::ranges::max(counts)};
  for (const AttentionSegment& segment : forest.attention_layout()) {
    for_each_overlap(runs, segment.queries, [&](const Run& run, Interval rows, RowRange queries) {
      if (run.rank != index) return;
      for (int64_t row = rows.begin; row < rows.end; ++row)
        share.rows.push_back(static_cast<int32_t>(row));
      std::vector<RowRange> seen = segment.keys;
      seen.back().length = static_cast<int32_t>(rows.end) - seen.back().begin;
      AttentionSegment& own = share.layout.emplace_back(AttentionSegment{queries, {}});
      for (RowRange range : seen) {
        for_each_overlap(runs, range, [&](const Run& holder, Interval, RowRange keys) {
          own.keys.push_back({holder.rank * share.longest + keys.begin, keys.length});
        });
      }
    });
  }
  return share;
}

TargetShare share_targets(const Targets& all, const std::vector<int32_t>& rows) {
  TargetShare share;
  for (int32_t i = 0; i < std::ssize(all.ids); ++i) {
    const int32_t row = all.rows[all.row_of[i]];
    const auto found = std::ranges::lower_bound(rows, row);
    if (found == rows.end() || *found != row) continue;
    share.targets.add(static_cast<int32_t>(found - rows.begin()), all.ids[i]);
    share.places.push_back(i);
  }
  return share;
}

}  // namespace treadle
