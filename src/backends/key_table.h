// A batch's AttentionLayout as tensors.
#pragma once

#include <any>
#include <typeindex>

#include "backends/device.h"
#include "batch/attention_layout.h"

namespace treadle {

// Query t sees the keys at the positions p below key_counts[t], in the rows
// key_rows[first_key[t] + p]. The tensors are i32. A kernel that takes its sizes from their shapes
// and `max_keys`, and all else from their contents, can be replayed after they have been refilled.
struct KeyTable {
  Tensor key_rows;  // Each segment's in turn. Any that follow are valid rows, and mean nothing.
  Tensor first_key;
  Tensor key_counts;
  int64_t max_keys = 0;         // No count is larger.
  bool one_query_each = false;  // In every segment, and in their order: a step of decoding.

  static KeyTable of(const AttentionLayout& layout, Device device);
  // Room for the steps of decoding that have so many queries.
  static KeyTable for_decoding(int64_t queries, int64_t max_keys, Device device);
  // Overwrites the tensors where they lie.
  void refill(const AttentionLayout& layout) const;
};

// What kernels derive from a batch's layout, made at first use and kept for its other layers.
class LayoutCache {
 public:
  template <typename T, typename Make>
  const T& get(Make make) {
    std::any& entry = entries_[typeid(T)];
    if (!entry.has_value()) entry = T(make());
    return std::any_cast<const T&>(entry);
  }

 private:
  std::map<std::type_index, std::any> entries_;
};

// Appends the rows of `range`.
void append_rows(std::vector<int32_t>& rows, RowRange range);

}  // namespace treadle
