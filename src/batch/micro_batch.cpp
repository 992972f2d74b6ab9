#include "batch/micro_batch.h"

#include <algorithm>
#include <numeric>

namespace treadle {
namespace {

// The prefix trees of some sorted sequences, none of which begins another.
class Trees {
 public:
  Trees(const Prefixes& prefixes, std::vector<int32_t> leaves, MicroBatch& batch)
      : prefixes_(prefixes), leaves_(std::move(leaves)), batch_(batch), last_(leaves_.size()) {
    for (size_t i = 0; i < leaves_.size(); ++i)
      shared_.push_back(i == 0 ? 0 : prefixes.shared(leaves_[i - 1], leaves_[i]));
    for (const Node& root : children({0, leaves_.size()})) {
      std::vector<Node> open = {add_segment(root)};
      while (!open.empty()) {
        const Node parent = open.back();
        open.pop_back();
        if (parent.end - parent.begin == 1) continue;
        // Siblings lie side by side, so that attention reads their ancestors once for all.
        for (const Node& child : children(parent)) open.push_back(add_segment(child));
      }
    }
  }

  // The forest's row for each token of the leaf with this place in the order.
  std::vector<int32_t> rows_of(size_t place) const {
    const Forest& forest = batch_.forest;
    std::vector<int32_t> rows(prefixes_.fed(leaves_[place]).size());
    for (int32_t at = last_[place]; at >= 0; at = forest.segments[at].parent) {
      const RowRange own = forest.segments[at].rows;
      const auto first = rows.begin() + forest.positions[own.begin];
      std::iota(first, first + own.length, own.begin);
    }
    return rows;
  }

 private:
  // Some leaves, whose first `depth` tokens lie in `segment` and its ancestors.
  struct Node {
    size_t begin = 0, end = 0;
    int64_t depth = 0;
    int32_t segment = -1;
  };

  std::vector<Node> children(const Node& parent) const {
    std::vector<Node> nodes;
    for (size_t i = parent.begin; i < parent.end; ++i) {
      if (i == parent.begin || shared_[i] == parent.depth)
        nodes.push_back({i, i, parent.depth, parent.segment});
      ++nodes.back().end;
    }
    return nodes;
  }

  // Extends the node by all that its leaves share.
  Node add_segment(const Node& node) {
    const std::span<const int32_t> ids = prefixes_.fed(leaves_[node.begin]);
    int64_t depth = std::ssize(ids);
    for (size_t i = node.begin + 1; i < node.end; ++i) depth = std::min(depth, shared_[i]);
    last_[node.begin] =
        batch_.forest.add_segment(ids.first(depth).subspan(node.depth), node.segment);
    for (int64_t position = node.depth; position < depth; ++position)
      batch_.row_origins.push_back({leaves_[node.begin], static_cast<int32_t>(position)});
    return {node.begin, node.end, depth, last_[node.begin]};
  }

  const Prefixes& prefixes_;
  std::vector<int32_t> leaves_;
  MicroBatch& batch_;
  std::vector<int32_t> last_;    // By leaf: its segment.
  std::vector<int64_t> shared_;  // With the leaf before.
};

struct Target {
  int32_t row = 0;
  int32_t id = 0;
  Origin origin;
};

// Those of its labels, each from the row `distance` before it.
void add_targets(const Prefixes& prefixes, int32_t member, const std::vector<int32_t>& rows,
                 size_t distance, std::vector<Target>& targets) {
  const Tokens& labels = prefixes.sequence(member).labels;
  int32_t index = 0;
  for (size_t place = distance; place < labels.size(); ++place) {
    if (labels[place] != kMasked)
      targets.push_back({rows[place - distance], labels[place], {member, index++}});
  }
}

void describe_tokens(const Tokens& ids, const std::vector<int32_t>& rows, MicroBatch& batch) {
  batch.next_tokens.resize(batch.forest.tokens.size());
  batch.multiplicity.resize(batch.forest.tokens.size());
  const int32_t number = batch.member_sequences.empty() ? 0 : batch.member_sequences.back() + 1;
  for (size_t place = 0; place < ids.size(); ++place) {
    batch.next_tokens[rows[place]] = place + 1 < ids.size() ? ids[place + 1] : 0;
    batch.multiplicity[rows[place]] += 1;
    batch.member_rows.push_back(rows[place]);
    batch.member_sequences.push_back(number);
  }
}

}  // namespace

MicroBatch merge_sequences(const Prefixes& prefixes, std::vector<int32_t> members) {
  prefixes.sort(members);
  // A sequence that begins the next one takes its rows from that.
  std::vector<int32_t> leaves;
  std::vector<size_t> leaf_of;
  for (size_t i = 0; i < members.size(); ++i) {
    leaf_of.push_back(leaves.size());
    if (i + 1 == members.size() ||
        prefixes.shared(members[i], members[i + 1]) < std::ssize(prefixes.fed(members[i]))) {
      leaves.push_back(members[i]);
    }
  }

  MicroBatch batch;
  const Trees trees(prefixes, std::move(leaves), batch);
  std::vector<Target> targets, second_targets;
  for (size_t i = 0; i < members.size(); ++i) {
    const std::vector<int32_t> rows = trees.rows_of(leaf_of[i]);
    add_targets(prefixes, members[i], rows, 1, targets);
    if (!prefixes.is_whole()) continue;
    add_targets(prefixes, members[i], rows, 2, second_targets);
    describe_tokens(prefixes.sequence(members[i]).ids, rows, batch);
  }
  std::ranges::stable_sort(targets, {}, &Target::row);
  std::ranges::stable_sort(second_targets, {}, &Target::row);
  for (const Target& target : targets) {
    batch.targets.add(target.row, target.id);
    batch.origins.push_back(target.origin);
  }
  for (const Target& target : second_targets) batch.second_targets.add(target.row, target.id);
  return batch;
}

}  // namespace treadle
