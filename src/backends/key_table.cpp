#include "backends/key_table.h"

#include <numeric>

namespace treadle {

void append_rows(std::vector<int32_t>& rows, RowRange range) {
  rows.resize(rows.size() + range.length);
  std::iota(rows.end() - range.length, rows.end(), range.begin);
}

KeyTable KeyTable::of(const AttentionLayout& layout, Device device) {
  size_t queries = 0;
  for (const AttentionSegment& segment : layout) queries += segment.queries.length;
  std::vector<int32_t> rows, firsts(queries), counts(queries);
  KeyTable table{.one_query_each = !layout.empty()};
  for (int32_t index = 0; const AttentionSegment& segment : layout) {
    const int32_t keys = segment.num_keys();
    for (int32_t row = segment.queries.begin; row < segment.queries.end(); ++row) {
      firsts.at(row) = static_cast<int32_t>(rows.size());
      counts[row] = keys - (segment.queries.end() - 1 - row);
    }
    for (RowRange range : segment.keys) append_rows(rows, range);
    table.max_keys = std::max<int64_t>(table.max_keys, keys);
    table.one_query_each &= segment.queries == RowRange{index++, 1};
  }
  table.key_rows = to_device(to_tensor(rows), device);
  table.first_key = to_device(to_tensor(firsts), device);
  table.key_counts = to_device(to_tensor(counts), device);
  return table;
}

KeyTable KeyTable::for_decoding(int64_t queries, int64_t max_keys, Device device) {
  const auto zeros = [&](int64_t count) {
    return at::zeros({count}, at::device(device).dtype(at::kInt));
  };
  return {zeros(queries * max_keys), zeros(queries), zeros(queries), max_keys, true};
}

void KeyTable::refill(const AttentionLayout& layout) const {
  const KeyTable now = of(layout, at::kCPU);
  if (now.one_query_each != one_query_each || now.max_keys > max_keys ||
      now.first_key.numel() != first_key.numel()) {
    throw GraphError("the layout does not fit its table");
  }
  copy_to_device(key_rows.narrow(0, 0, now.key_rows.numel()), now.key_rows);
  copy_to_device(first_key, now.first_key);
  copy_to_device(key_counts, now.key_counts);
}

}  // namespace treadle
