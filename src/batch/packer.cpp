#include "batch/packer.h"

#include <algorithm>

#include "batch/bins.h"

namespace treadle {
namespace {

// A trunk with some of its branches.
struct Subtree {
  int32_t tree = 0;
  std::vector<int32_t> branches;
  Load load;
};

struct Target {
  int32_t row = 0;
  int32_t id = 0;
  Origin origin;
};

class BatchBuilder {
 public:
  explicit BatchBuilder(Coverage coverage) : whole_(coverage == Coverage::whole) {}

  // How many tokens of the trunk its branches share. Looking ahead, the last differs among them.
  int64_t shared_length(const Tree& tree) const { return std::ssize(tree.trunk) - whole_; }

  // How many tokens of the sequence go through the model; 0 if it is left out.
  int64_t fed_length(const Tree& tree, const Branch& branch) const {
    if (whole_) return std::ssize(tree.trunk) + std::ssize(branch.tokens);
    auto last = std::ssize(branch.labels) - 1;
    while (last >= 0 && branch.labels[last] == kMasked) --last;
    return last < 0 ? 0 : std::ssize(tree.trunk) + last;
  }

  int64_t size() const { return std::ssize(batch_.forest.tokens); }

  void append(const Tree& tree, const Subtree& subtree) {
    Forest& forest = batch_.forest;
    const int64_t shared = subtree.branches.size() == 1 ? 0 : shared_length(tree);
    const int64_t shared_begin = size();
    const int32_t parent = shared > 0 ? forest.add_segment(tree.trunk.first(shared)) : -1;
    for (int32_t b : subtree.branches) {
      const Branch& branch = tree.branches[b];
      Tokens sequence(tree.trunk.begin(), tree.trunk.end());
      sequence.insert(sequence.end(), branch.tokens.begin(), branch.tokens.end());
      sequence.resize(fed_length(tree, branch));

      std::vector<int32_t> rows;
      rows.reserve(sequence.size());
      for (int64_t p = 0; p < std::ssize(sequence); ++p) {
        rows.push_back(static_cast<int32_t>(p < shared ? shared_begin + p : size() + p - shared));
      }
      if (std::ssize(sequence) > shared)
        forest.add_segment(std::span(sequence).subspan(shared), parent);
      while (std::ssize(batch_.row_origins) < size()) {
        batch_.row_origins.push_back(
            {subtree.tree, b, forest.positions[batch_.row_origins.size()]});
      }
      for (int32_t offset = 0; offset < std::ssize(branch.labels); ++offset) {
        const int32_t label = branch.labels[offset];
        const int64_t position = std::ssize(tree.trunk) + offset;
        if (label == kMasked) continue;
        targets_.push_back({rows[position - 1], label, {subtree.tree, b, offset}});
        if (whole_ && position >= 2) second_targets_.push_back({rows[position - 2], label, {}});
      }
      if (whole_) describe(sequence, rows);
    }
  }

  MicroBatch finish() && {
    std::ranges::stable_sort(targets_, {}, &Target::row);
    std::ranges::stable_sort(second_targets_, {}, &Target::row);
    for (const Target& target : targets_) {
      batch_.targets.add(target.row, target.id);
      batch_.origins.push_back(target.origin);
    }
    for (const Target& target : second_targets_) batch_.second_targets.add(target.row, target.id);
    return std::move(batch_);
  }

 private:
  void describe(const Tokens& sequence, const std::vector<int32_t>& rows) {
    batch_.next_tokens.resize(size());
    batch_.multiplicity.resize(size());
    for (size_t p = 0; p < rows.size(); ++p) {
      batch_.next_tokens[rows[p]] = p + 1 < rows.size() ? sequence[p + 1] : 0;
      batch_.multiplicity[rows[p]] += 1;
      batch_.member_rows.push_back(rows[p]);
      batch_.member_sequences.push_back(sequences_);
    }
    ++sequences_;
  }

  bool whole_;
  MicroBatch batch_;
  std::vector<Target> targets_, second_targets_;
  int32_t sequences_ = 0;
};

// Of the tokens from position `begin` up to `end`.
double cost_of(int64_t begin, int64_t end, const TokenCosts& costs) {
  return (end - begin) * (costs.token + costs.pair * (begin + end + 1) / 2);
}

std::vector<Subtree> split(std::span<const Tree> trees, int64_t token_budget,
                           const BatchBuilder& rule, const TokenCosts& costs) {
  std::vector<Subtree> subtrees;
  for (int32_t t = 0; t < std::ssize(trees); ++t) {
    const Tree& tree = trees[t];
    const int64_t shared = rule.shared_length(tree);
    for (int32_t b = 0; b < std::ssize(tree.branches); ++b) {
      const Branch& branch = tree.branches[b];
      const int64_t length = rule.fed_length(tree, branch);
      if (length == 0) continue;
      if (subtrees.empty() || subtrees.back().tree != t ||
          subtrees.back().load.tokens + length - shared > token_budget) {
        subtrees.push_back({t, {}, {shared, cost_of(0, shared, costs)}});
      }
      const int64_t targets =
          std::ssize(branch.labels) - std::ranges::count(branch.labels, kMasked);
      subtrees.back().branches.push_back(b);
      subtrees.back().load.tokens += length - shared;
      subtrees.back().load.cost += cost_of(shared, length, costs) + costs.target * targets;
    }
  }
  return subtrees;
}

}  // namespace

std::vector<MicroBatch> pack(std::span<const Tree> trees, int64_t token_budget, Coverage coverage,
                             const PackOptions& options) {
  const BatchBuilder rule(coverage);
  std::vector<Subtree> subtrees = split(trees, token_budget, rule, options.costs);
  // Repeating a trunk costs less than a replica without work.
  for (int64_t budget = token_budget; std::ssize(subtrees) < options.replicas && budget > 1;) {
    budget -= budget / 8 + 1;
    subtrees = split(trees, budget, rule, options.costs);
  }
  std::vector<Load> loads;
  loads.reserve(subtrees.size());
  for (const Subtree& subtree : subtrees) loads.push_back(subtree.load);

  const std::vector<Bins> assigned =
      assign_bins(loads, token_budget, options.replicas, options.at_least);
  std::vector<MicroBatch> batches;
  for (const Bin& bin : assigned.at(options.replica)) {
    BatchBuilder builder(coverage);
    for (size_t index : bin.items) builder.append(trees[subtrees[index].tree], subtrees[index]);
    batches.push_back(std::move(builder).finish());
  }
  return batches;
}

}  // namespace treadle
