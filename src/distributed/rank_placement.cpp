#include "distributed/rank_placement.h"

#include <algorithm>

namespace treadle {

RankPlacement::RankPlacement(Partition partition, World world)
    : partition(std::move(partition)),
      world(std::move(world)),
      rank(this->world.rank()),
      everyone(mesh().ranks()) {
  if (rank < 0 || rank >= mesh().size()) {
    throw InputError("rank {} lies outside a layout of {} ranks", rank, mesh().size());
  }
  for (const Ranks& ranks : this->partition.process_groups()) {
    if (std::ranges::binary_search(ranks, rank) && !this->world.has(ranks)) {
      throw InputError("rank {} lacks the process group of {} ranks from {} to {}", rank,
                       ranks.size(), ranks.front(), ranks.back());
    }
  }
}

Tensor RankPlacement::reduce(const Tensor& x, std::string_view what, Reducer reducer) const {
  if (everyone.size() > 1) world.all_reduce(everyone, x, reducer).wait(what);
  return x;
}

}  // namespace treadle
