// Where one rank stands in a model's partition.
#pragma once

#include "compiler/partition.h"
#include "distributed/world.h"

namespace treadle {

struct RankPlacement {
  // Throws InputError unless the world has every group that the partition gives its rank.
  RankPlacement(Partition partition, World world);

  Partition partition;
  World world;
  int rank;
  Ranks everyone;

  const Mesh& mesh() const { return partition.mesh(); }
  int index(Axis axis) const { return mesh().index(axis, rank); }
  // The ranks of a tp group compute the same results, and only the first counts them.
  bool counts_results() const { return index(Axis::tp) == 0; }
  Ranks group(Axis axis) const { return mesh().groups(axis)->group_of(rank); }

  // For the little that the ranks agree on outside a graph: in place, over all of them.
  Tensor reduce(const Tensor& x, std::string_view what, Reducer reducer = Reducer::sum) const;
};

}  // namespace treadle
