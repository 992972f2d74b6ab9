#include "batch/packer.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "batch/bins.h"

namespace treadle {
namespace {

// Sequences that stay together.
struct Unit {
  std::vector<int32_t> members;  // Sorted.
  int64_t trunk = 0;             // The tokens that all of them share.
  Load load;
};

// The units from `begin` up to `end`.
struct Subtree {
  size_t begin = 0, end = 0;
};

// All the units, in the order of a walk through their prefix trees.
class Units {
 public:
  Units(const Prefixes& prefixes, int32_t count, int together, const TokenCosts& costs)
      : prefixes_(prefixes), costs_(costs) {
    for (int32_t first = 0; first < count; first += together) {
      Unit unit = make_unit(first, std::min(count, first + together));
      if (!unit.members.empty()) units_.push_back(std::move(unit));
    }
    std::ranges::stable_sort(units_, [&](const Unit& a, const Unit& b) {
      return prefixes.precedes(a.members[0], b.members[0]);
    });
    for (size_t i = 0; i < units_.size(); ++i) {
      overlaps_.push_back(i == 0 ? Load() : overlap(i - 1, i));
      totals_.push_back(totals_.back() + units_[i].load - overlaps_[i]);
    }
  }

  size_t size() const { return units_.size(); }
  const std::vector<int32_t>& members(size_t unit) const { return units_[unit].members; }
  Load load(Subtree part) const {
    return totals_[part.end] - totals_[part.begin] + overlaps_[part.begin];
  }
  // What two units have in common.
  Load overlap(size_t a, size_t b) const {
    const int64_t shared = prefixes_.shared(units_[a].members[0], units_[b].members[0]);
    return prefix_load(std::min({shared, units_[a].trunk, units_[b].trunk}));
  }

  // Into subtrees of at most `limit` tokens. A cut repeats what the units beside it share, and the
  // cuts are those that repeat the least in all.
  std::vector<Subtree> cut(int64_t limit) const {
    std::vector<int64_t> repeated(size() + 1);  // By the number of units that are covered.
    std::vector<size_t> last_cut(size() + 1);
    const auto with_cut = [&](size_t at) { return repeated[at] + overlaps_[at].tokens; };
    std::deque<size_t> cuts;  // Those that may yet be best, cheapest first.
    for (size_t end = 1; end <= size(); ++end) {
      while (!cuts.empty() && with_cut(cuts.back()) >= with_cut(end - 1)) cuts.pop_back();
      cuts.push_back(end - 1);
      while (cuts.size() > 1 && load({cuts.front(), end}).tokens > limit) cuts.pop_front();
      last_cut[end] = cuts.front();
      repeated[end] = with_cut(cuts.front());
    }
    std::vector<Subtree> parts;
    for (size_t end = size(); end > 0; end = last_cut[end]) parts.push_back({last_cut[end], end});
    std::ranges::reverse(parts);
    return parts;
  }

 private:
  Load prefix_load(int64_t length) const {
    return {length, length * (costs_.token + costs_.pair * (length + 1) / 2)};
  }

  Unit make_unit(int32_t begin, int32_t end) const {
    Unit unit{.trunk = INT64_MAX};
    for (int32_t index = begin; index < end; ++index) {
      if (!prefixes_.fed(index).empty()) unit.members.push_back(index);
    }
    prefixes_.sort(unit.members);
    for (size_t i = 0; i < unit.members.size(); ++i) {
      const int32_t own = unit.members[i];
      const int64_t length = std::ssize(prefixes_.fed(own));
      const int64_t shared = i == 0 ? 0 : prefixes_.shared(unit.members[i - 1], own);
      unit.trunk = std::min(unit.trunk, i == 0 ? length : shared);
      unit.load = unit.load + prefix_load(length) - prefix_load(shared);
      unit.load.cost += costs_.target * prefixes_.sequence(own).targets();
    }
    return unit;
  }

  const Prefixes& prefixes_;
  TokenCosts costs_;
  std::vector<Unit> units_;
  std::vector<Load> overlaps_;           // Of each with the one before.
  std::vector<Load> totals_ = {Load()};  // Of the first so many, merged.
};

struct Packing {
  std::vector<Subtree> parts;
  std::vector<Bins> bins;  // Of parts, by replica.
  double time = INFINITY;
};

// Parts that meet in a bin are merged too.
double merged_cost(const Units& units, const std::vector<Subtree>& parts, Bin bin) {
  std::ranges::sort(bin.items);
  for (size_t i = 1; i < bin.items.size(); ++i)
    bin.load.cost -= units.overlap(parts[bin.items[i - 1]].end - 1, parts[bin.items[i]].begin).cost;
  return bin.load.cost;
}

Packing assign(const Units& units, std::vector<Subtree> parts, int64_t token_budget,
               const PackLayout& layout) {
  std::vector<Load> loads;
  loads.reserve(parts.size());
  for (Subtree part : parts) loads.push_back(units.load(part));
  Packing packing{
      std::move(parts),
      assign_bins(loads, token_budget, layout.replicas, least_micro_batches(layout.pipeline_ranks)),
      0};
  for (const Bins& own : packing.bins) {
    double total = 0, largest = 0;
    for (const Bin& bin : own) {
      const double cost = merged_cost(units, packing.parts, bin);
      total += cost;
      largest = std::max(largest, cost);
    }
    packing.time = std::max(packing.time, total + (layout.pipeline_ranks - 1) * largest);
  }
  return packing;
}

// Smaller parts repeat more, but let replicas and stages share the work more evenly.
Packing choose_packing(const Units& units, int64_t token_budget, const PackLayout& layout) {
  Packing best = assign(units, units.cut(token_budget), token_budget, layout);
  if (layout.replicas == 1 && layout.pipeline_ranks == 1) return best;
  size_t tried = best.parts.size();
  for (int64_t limit = token_budget; limit > 0 && tried < units.size();) {
    limit -= limit / 8 + 1;
    std::vector<Subtree> parts = units.cut(limit);
    if (2 * parts.size() < 3 * tried && parts.size() < units.size()) continue;
    tried = parts.size();
    Packing other = assign(units, std::move(parts), token_budget, layout);
    if (other.time < best.time) best = std::move(other);
  }
  return best;
}

}  // namespace

std::vector<MicroBatch> pack(std::span<const Sequence> sequences, const PackOptions& options,
                             const PackLayout& layout) {
  const Prefixes prefixes(sequences, options.coverage);
  const Units units(prefixes, static_cast<int32_t>(sequences.size()), options.together,
                    layout.costs);
  const Packing packing = choose_packing(units, options.token_budget, layout);
  std::vector<MicroBatch> batches;
  for (const Bin& bin : packing.bins.at(layout.replica)) {
    std::vector<int32_t> members;
    for (size_t item : bin.items) {
      for (size_t unit = packing.parts[item].begin; unit < packing.parts[item].end; ++unit)
        members.insert(members.end(), units.members(unit).begin(), units.members(unit).end());
    }
    batches.push_back(merge_sequences(prefixes, std::move(members)));
  }
  return batches;
}

}  // namespace treadle
