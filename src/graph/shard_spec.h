// How a parameter is divided among ranks, and the shard that one of them holds.
#pragma once

#include <algorithm>

#include "graph/mesh.h"
#include "graph/type.h"

namespace treadle {

// The numbers from `begin` up to `end`.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  Interval operator&(const Interval& other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// Share `index` of `total` things, where the shares differ by one at most.
inline Interval even_share(int64_t total, int64_t shares, int64_t index) {
  return {total * index / shares, total * (index + 1) / shares};
}

// All that a model file says about parallelism, for a parameter [experts, outputs, inputs] whose
// first dimension, or first and last, may be absent.
struct ShardSpec {
  enum class Side { none, outputs, inputs };

  Side side = Side::none;  // The dimension that tp divides.
  int64_t heads = 0;       // If it is made of heads, which stay whole.
  int64_t blocks = 1;      // If the outputs are several matrices, each of which is divided.
  bool by_expert = false;  // Whether ep divides the first dimension.

  static ShardSpec outputs(int64_t heads = 0) { return {Side::outputs, heads}; }
  static ShardSpec inputs(int64_t heads = 0) { return {Side::inputs, heads}; }

  // This spec if it is on that side, and otherwise one by expert alone.
  ShardSpec only(Side kept) const {
    return side == kept ? *this : ShardSpec{.by_expert = by_expert};
  }
  // The dimension that tp divides.
  size_t dim(size_t rank) const { return side == Side::outputs && rank > 1 ? rank - 2 : rank - 1; }
  // The ranks that hold the same shard and see different tokens.
  Axis replicas() const { return by_expert ? Axis::expert_replicas : Axis::replicas; }
  // What the shards of a parameter are held in. Where their rows would end within a block, that is
  // a plain dtype with the very values of the packed one.
  DType held_dtype(DType dtype, const Shape& whole, const Mesh& mesh) const;
};

// One rank's shard of a parameter. Its elements keep the order that they have in the whole.
class Shard {
 public:
  Shard(const Shape& whole, const ShardSpec& shard_spec, const Mesh& mesh, int rank);

  const Shape& shape() const { return shape_; }
  // Where the whole's elements in `range` lie in the shard, as far as it has them.
  Interval locate(const Interval& range) const { return {before(range.begin), before(range.end)}; }

  // Calls visit(offset in the whole, offset in the shard, length) for the shard's elements in
  // `own`.
  template <typename Visit>
  void for_each_run(const Interval& own, Visit visit) const {
    for (int64_t at = own.begin; at < own.end;) {
      const int64_t within = at % run_.size();
      const int64_t length = std::min(run_.size() - within, own.end - at);
      visit(experts_.begin + at / run_.size() * period_ + run_.begin + within, at, length);
      at += length;
    }
  }

 private:
  int64_t before(int64_t offset) const;

  // The shard is `run_` of every `period_` elements within `experts_`.
  Shape shape_;
  Interval experts_;
  int64_t period_;
  Interval run_;
};

// Collectives need equal lengths, so the replicas' shares of `count` elements all have this one but
// the last ones. It is a whole number of blocks.
inline int64_t replica_length(int64_t count, int64_t replicas, int64_t block = 1) {
  return (count / block + replicas - 1) / replicas * block;
}

}  // namespace treadle
