#include "backends/key_table.h"

#include <ATen/ops/searchsorted.h>

#include <numeric>

namespace treadle {

void append_rows(std::vector<int32_t>& rows, RowRange range) {
  rows.resize(rows.size() + range.length);
  std::iota(rows.end() - range.length, rows.end(), range.begin);
}

// Only the ranges travel, in one message, and the device spells out their rows.
KeyTable KeyTable::of(const AttentionLayout& layout, Device device) {
  int64_t queries = 0;
  for (const AttentionSegment& segment : layout) queries += segment.queries.length;
  std::vector<int32_t> message(2 * queries), ends, shifts;
  KeyTable table{.one_query_each = !layout.empty()};
  int32_t total = 0;
  for (int32_t index = 0; const AttentionSegment& segment : layout) {
    const int32_t keys = segment.num_keys();
    for (int32_t row = segment.queries.begin; row < segment.queries.end(); ++row) {
      message[row] = total;
      message.at(queries + row) = keys - (segment.queries.end() - 1 - row);
    }
    for (RowRange range : segment.keys) {
      shifts.push_back(range.begin - total);
      ends.push_back(total += range.length);
    }
    table.max_keys = std::max<int64_t>(table.max_keys, keys);
    table.one_query_each &= segment.queries == RowRange{index++, 1};
  }
  for (const auto* list : {&ends, &shifts})
    message.insert(message.end(), list->begin(), list->end());
  const std::vector<Tensor> parts =
      to_device(to_tensor(message), device)
          .split_with_sizes({queries, queries, std::ssize(ends), std::ssize(ends)});
  const Tensor places = at::arange(total, parts[0].options());
  const Tensor ranges = at::searchsorted(parts[2], places, /*out_int32=*/true, /*right=*/true);
  table.key_rows = parts[3].index_select(0, ranges).add_(places);
  table.first_key = parts[0];
  table.key_counts = parts[1];
  return table;
}

KeyTable KeyTable::for_decoding(int64_t queries, int64_t max_keys, Device device) {
  const auto zeros = [&](int64_t count) {
    return at::zeros({count}, at::device(device).dtype(at::kInt));
  };
  return {zeros(queries * max_keys), zeros(queries), zeros(queries), max_keys, true};
}

void KeyTable::refill(const AttentionLayout& layout) const {
  const KeyTable now = of(layout, key_rows.device());
  if (now.one_query_each != one_query_each || now.max_keys > max_keys ||
      now.first_key.numel() != first_key.numel()) {
    throw GraphError("the layout does not fit its table");
  }
  key_rows.narrow(0, 0, now.key_rows.numel()).copy_(now.key_rows);
  first_key.copy_(now.first_key);
  key_counts.copy_(now.key_counts);
}

}  // namespace treadle
