// Shares loads out among bins of bounded size, and the bins among replicas.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace treadle {

struct Load {
  int64_t tokens = 0;
  double cost = 0;

  Load operator+(const Load& other) const { return {tokens + other.tokens, cost + other.cost}; }
  Load operator-(const Load& other) const { return {tokens - other.tokens, cost - other.cost}; }
};

struct Bin {
  std::vector<size_t> items;
  Load load;
};
using Bins = std::vector<Bin>;

// For a pipeline of that many ranks, which then idles for about a fifth of a step.
inline int least_micro_batches(int ranks) { return ranks > 1 ? 4 * ranks : 1; }

// By replica, equally many bins: the fewest that hold the loads, but `at_least` if there are loads
// enough. Only a bin with a single load exceeds `token_budget`. Unless one replica may take as few
// as it can, the bins' costs are made even, and so are the replicas'.
std::vector<Bins> assign_bins(std::span<const Load> loads, int64_t token_budget, int replicas,
                              int at_least);

}  // namespace treadle
