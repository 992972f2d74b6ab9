#include "batch/bins.h"

#include <algorithm>
#include <numeric>

namespace treadle {
namespace {

double cost_of(const Bin& bin) { return bin.load.cost; }

class Filler {
 public:
  Filler(std::span<const Load> loads, int64_t budget) : loads_(loads), budget_(budget) {}

  // First fit, longest first.
  Bins fewest() const {
    Bins bins;
    for (size_t item : descending(&Load::tokens)) {
      auto bin = std::ranges::find_if(bins, [&](const Bin& b) { return fits(b, item); });
      add(bin == bins.end() ? bins.emplace_back() : *bin, item);
    }
    return bins;
  }

  // The costliest first, each to the lightest bin with room. Empty if one finds none.
  Bins even(size_t count) const {
    Bins bins(count);
    for (size_t item : descending(&Load::cost)) {
      Bin* best = nullptr;
      for (Bin& bin : bins) {
        if (fits(bin, item) && (!best || cost_of(bin) < cost_of(*best))) best = &bin;
      }
      if (!best) return {};
      add(*best, item);
    }
    return bins;
  }

 private:
  template <typename Key>
  std::vector<size_t> descending(Key key) const {
    std::vector<size_t> order(loads_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t item) { return loads_[item].*key; });
    return order;
  }

  bool fits(const Bin& bin, size_t item) const {
    return bin.items.empty() || bin.load.tokens + loads_[item].tokens <= budget_;
  }

  void add(Bin& bin, size_t item) const {
    bin.items.push_back(item);
    bin.load = bin.load + loads_[item];
  }

  std::span<const Load> loads_;
  int64_t budget_;
};

}  // namespace

std::vector<Bins> assign_bins(std::span<const Load> loads, int64_t token_budget, int replicas,
                              int at_least) {
  const Filler filler(loads, token_budget);
  Bins bins = filler.fewest();
  if (replicas == 1 && at_least == 1) return {bins};

  const auto rounds_for = [&](size_t count) { return (count + replicas - 1) / replicas; };
  const size_t rounds =
      std::max(rounds_for(bins.size()), std::min<size_t>(at_least, rounds_for(loads.size())));
  // Bins too full to be evened out are nearly even as they are.
  if (Bins even = filler.even(rounds * replicas); !even.empty()) bins = std::move(even);
  bins.resize(rounds * replicas);
  std::ranges::stable_sort(bins, std::greater(), cost_of);

  // Replicas that share experts move in step, so each round holds bins that are alike.
  std::vector<Bins> assigned(replicas);
  std::vector<double> totals(replicas);
  std::vector<int> order(replicas);
  std::iota(order.begin(), order.end(), 0);
  for (auto bin = bins.begin(); bin != bins.end();) {
    std::ranges::stable_sort(order, {}, [&](int replica) { return totals[replica]; });
    for (int replica : order) {
      totals[replica] += cost_of(*bin);
      assigned[replica].push_back(std::move(*bin++));
    }
  }
  // A pipeline fills and drains at the pace of its first and last micro-batches.
  for (Bins& own : assigned) {
    Bins arranged;
    for (size_t i = 0; i < own.size(); ++i) {
      arranged.insert(i % 2 ? arranged.begin() : arranged.end(), std::move(own[i]));
    }
    own = std::move(arranged);
  }
  return assigned;
}

}  // namespace treadle
