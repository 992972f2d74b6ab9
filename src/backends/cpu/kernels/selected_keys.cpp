#include "backends/cpu/kernels/selected_keys.h"

#include <algorithm>
#include <numeric>

namespace treadle::cpu {

int64_t selected_pairs(std::span<const QueryRun> runs, const Selection& selection) {
  int64_t pairs = 0;
  for (const QueryRun& run : runs) {
    pairs += selection.positions == nullptr
                 ? run.pairs()
                 : std::min(run.pairs(), run.queries.length * selection.width);
  }
  return pairs;
}

void find_selected_rows(const QueryRun& run, int32_t index, const Selection& selection,
                        std::vector<int32_t>& rows) {
  const int32_t seen = run.first_keys + index;
  if (selection.positions == nullptr) {
    rows.resize(seen);
    auto to = rows.begin();
    for_each_key_range(*run.segment, 0, seen, [&](RowRange keys) {
      std::iota(to, to + keys.length, keys.begin);
      to += keys.length;
    });
    return;
  }
  const int32_t* from = selection.positions + (run.queries.begin + index) * selection.width;
  const int32_t* const end = std::partition_point(from, from + selection.width,
                                                  [=](int32_t p) { return p >= 0 && p < seen; });
  rows.resize(end - from);
  int32_t* to = rows.data();
  int32_t passed = 0;
  for_each_key_range(*run.segment, 0, seen, [&](RowRange keys) {
    const int32_t shift = keys.begin - passed, limit = passed + keys.length;
    const int64_t count = (limit == seen ? end : std::lower_bound(from, end, limit)) - from;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = from[i] + shift;
    from += count;
    to += count;
    passed = limit;
  });
}

std::vector<std::span<const QueryRun>> cut_evenly(std::span<const QueryRun> runs,
                                                  const Selection& selection, int64_t count) {
  const int64_t total = selected_pairs(runs, selection) + 1;
  std::vector<std::span<const QueryRun>> stretches;
  int64_t done = 0, current = -1;
  for (const QueryRun& run : runs) {
    const int64_t pairs = selected_pairs({&run, 1}, selection);
    const int64_t stretch = (done + pairs / 2) * count / total;
    done += pairs;
    if (stretch != current) stretches.emplace_back(&run, 0);
    current = stretch;
    stretches.back() = {stretches.back().data(), &run + 1};
  }
  return stretches;
}

}  // namespace treadle::cpu
