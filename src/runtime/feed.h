// Batches as a graph takes them.
#pragma once

#include "backends/key_table.h"
#include "batch/packer.h"
#include "graph/mesh.h"

namespace treadle {

struct Feed {
  TensorMap inputs;  // On the host, or on the device already.
  Sizes sizes;
  AttentionLayout layout;
  // In decoding, by window: the layout of the layers whose keys have a pool of their own.
  std::map<int64_t, AttentionLayout> window_layouts;
  // By window, where the layouts' tables must lie in a certain place.
  std::map<int64_t, KeyTable> key_tables;

  const AttentionLayout& layout_for(int64_t window) const {
    const auto own = window_layouts.find(window);
    return own == window_layouts.end() ? layout : own->second;
  }

  void set_targets(const Targets& targets, const std::string& prefix = "");
};

// A micro-batch, and the share of it that falls to one rank of a cp group.
class RankBatch {
 public:
  RankBatch(MicroBatch whole, const Mesh& mesh, int rank);

  MicroBatch whole;
  Feed feed;

  // Where its own lie among the whole's.
  const std::vector<int32_t>& rows() const { return rows_; }
  const std::vector<int32_t>& targets() const { return targets_; }

  // Takes a value for every row of the whole, and feeds those of its own.
  template <typename T>
  void feed_by_row(const std::string& name, const std::vector<T>& values) {
    feed.inputs[name] = to_tensor(values).index_select(0, to_tensor(rows_));
  }
  // Returns the places of its own.
  std::vector<int32_t> feed_targets(const Targets& all, const std::string& prefix = "");

 private:
  std::vector<int32_t> rows_, targets_;
};

}  // namespace treadle
