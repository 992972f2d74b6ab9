// Turns a Selection into key rows, and shares its queries among threads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels/query_blocks.h"
#include "backends/cpu/kernels/sparse_kernels.h"

namespace treadle::cpu {

// An upper bound on the (query, key) pairs that the runs select.
int64_t selected_pairs(std::span<const QueryRun> runs, const Selection& selection);

// Replaces `rows` with the key rows that query `index` of the run selects, in order of position.
void find_selected_rows(const QueryRun& run, int32_t index, const Selection& selection,
                        std::vector<int32_t>& rows);

struct SelectedKeys {
  int64_t query = 0;  // Its row.
  std::span<const int32_t> rows;
  std::span<const int32_t> next_rows;  // Those of the query after it, to be fetched ahead.
};

// Calls body(SelectedKeys) for each query of the runs, in order.
template <class Body>
void for_each_query(std::span<const QueryRun> runs, const Selection& selection, const Body& body) {
  thread_local std::vector<int32_t> rows, next_rows;
  int64_t pending = -1;
  for (const QueryRun& run : runs) {
    for (int32_t i = 0; i < run.queries.length; ++i) {
      find_selected_rows(run, i, selection, next_rows);
      if (pending >= 0) body(SelectedKeys{pending, rows, next_rows});
      pending = run.queries.begin + i;
      rows.swap(next_rows);
    }
  }
  if (pending >= 0) body(SelectedKeys{pending, rows, {}});
}

// Cuts the runs into at most `count` stretches, none empty, that select about as many pairs each.
std::vector<std::span<const QueryRun>> cut_evenly(std::span<const QueryRun> runs,
                                                  const Selection& selection, int64_t count);

}  // namespace treadle::cpu
