#include "backends/cpu/kernels/query_blocks.h"

#include <gtest/gtest.h>

#include <utility>

namespace treadle::cpu {
namespace {

using Summary = std::vector<std::pair<int32_t, int32_t>>;

// Each block's queries and shared keys.
Summary summarise(const AttentionLayout& layout, int64_t max_queries) {
  std::vector<QueryRun> runs;
  std::vector<QueryBlock> blocks;
  cut_into_runs(layout, max_queries, runs);
  join_siblings(runs, max_queries, blocks);
  Summary summary;
  for (const QueryBlock& block : blocks) summary.emplace_back(block.queries, block.shared_keys);
  return summary;
}

TEST(QueryBlocks, ALongSegmentIsCut) {
  EXPECT_EQ(summarise({{{0, 10}, {{0, 10}}}}, 4), (Summary{{4, 0}, {4, 0}, {2, 0}}));
}

TEST(QueryBlocks, SiblingsShareTheirPromptAndCousinsStayApart) {
  const AttentionLayout layout = {{{0, 1}, {{0, 16}, {16, 5}, {100, 2}}},
                                  {{1, 1}, {{0, 16}, {16, 5}, {110, 3}}},
                                  {{2, 1}, {{0, 16}, {16, 5}, {120, 1}}},
                                  {{3, 1}, {{0, 16}, {32, 7}, {130, 1}}},
                                  {{4, 1}, {{48, 9}}}};
  EXPECT_EQ(summarise(layout, 8), (Summary{{3, 21}, {1, 0}, {1, 0}}));
}

}  // namespace
}  // namespace treadle::cpu
