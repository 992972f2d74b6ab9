#include "engine/score.h"

#include <algorithm>

#include "base/settings.h"
#include "compiler/compile.h"
#include "models/heads.h"
#include "runtime/runner.h"

namespace treadle {

namespace {

// The micro-batches to take through the pipeline before it drains. Where they come round to a rank
// again, it cannot wait for what it has sent, and holds all that until then.
size_t wave_length(const Pipeline& pipeline) {
  constexpr size_t kPerRank = 4;
  return pipeline.chunks() == 1 ? SIZE_MAX : kPerRank * pipeline.ranks();
}

}  // namespace

TreeLogProbs score(Model& model, std::span<const Tree> trees, const ScoreOptions& options) {
  require_positive("temperature", options.temperature);
  require_positive("micro_batch_tokens", options.micro_batch_tokens);
  const RankPlacement& placement = model.placement();
  Graph graph = scoring_graph(model.definition(), options.temperature, options.with_adapters);
  Runner runner(compile_scoring(std::move(graph), placement.partition, placement.rank).stages,
                model.run_context());

  // Every label has a place in one list, which one rank fills.
  std::vector<std::vector<int64_t>> starts;
  int64_t labels = 0;
  for (const Tree& tree : trees) {
    starts.emplace_back();
    for (const Branch& branch : tree.branches) {
      starts.back().push_back(std::exchange(labels, labels + std::ssize(branch.labels)));
    }
  }
  const Tensor list = at::zeros({labels}, at::kFloat);
  const std::span<float> all = elements<float>(list);

  const std::vector<RankBatch> batches = pack_batches(placement, trees, options.micro_batch_tokens);
  for (std::span<const RankBatch> left = batches; !left.empty();) {
    const auto wave =
        left.first(std::min(left.size(), wave_length(placement.partition.pipeline())));
    left = left.subspan(wave.size());
    runner.run(wave, {[&](size_t index, const TensorMap& results) {
                 if (results.empty() || !placement.counts_results()) return;
                 const float* next = results.at("logprobs").data_ptr<float>();
                 for (int32_t target : wave[index].targets()) {
                   const Origin& origin = wave[index].whole.origins[target];
                   all[starts[origin.tree][origin.branch] + origin.offset] = *next++;
                 }
               }});
  }
  placement.reduce(list, "collecting log-probabilities");

  TreeLogProbs result(trees.size());
  for (size_t t = 0; t < trees.size(); ++t) {
    for (size_t b = 0; b < trees[t].branches.size(); ++b) {
      const std::span<float> own = all.subspan(starts[t][b], trees[t].branches[b].labels.size());
      result[t].emplace_back(own.begin(), own.end());
    }
  }
  return result;
}

Evaluation evaluate(Model& model, std::span<const Example> examples, int64_t micro_batch_tokens) {
  const std::vector<Tree> trees = as_trees(model, examples);
  Evaluation result{.targets = count_targets(trees)};
  for (const auto& tree : score(model, trees, {.micro_batch_tokens = micro_batch_tokens})) {
    for (const auto& branch : tree) {
      for (float logprob : branch) result.loss_sum -= logprob;
    }
  }
  return result;
}

std::vector<Tree> as_trees(const Model& model, std::span<const Example> examples) {
  std::vector<Tree> trees;
  for (const Example& example : examples) {
    const std::string what = "row " + std::to_string(trees.size());
    const std::span<const int32_t> ids = example.ids, labels = example.labels;
    if (labels.size() != ids.size()) {
      throw InputError("{} has {} ids and {} labels", what, ids.size(), labels.size());
    }
    model.check_ids(ids, what);
    model.check_length(std::ssize(ids), what);
    for (const int32_t& label : labels) {
      if (label != kMasked) model.check_ids({&label, 1}, "a label of " + what);
    }
    trees.push_back(ids.empty() ? Tree()
                                : Tree{ids.first(1), {{ids.subspan(1), labels.subspan(1)}}});
  }
  return trees;
}

std::vector<Tree> as_trees(const Model& model, std::span<const Group> groups) {
  std::vector<Tree> trees;
  for (const Group& group : groups) {
    const std::string what = "group " + std::to_string(trees.size());
    if (group.prompt.empty()) throw InputError("{} has an empty prompt", what);
    model.check_ids(group.prompt, what);
    Tree& tree = trees.emplace_back(Tree{group.prompt, {}});
    for (const Completion& completion : group.completions) {
      model.check_ids(completion.ids, what);
      model.check_length(std::ssize(group.prompt) + std::ssize(completion.ids), what);
      tree.branches.push_back({completion.ids, completion.ids});
    }
  }
  return trees;
}

int64_t count_targets(std::span<const Tree> trees) {
  int64_t count = 0;
  for (const Tree& tree : trees) {
    for (const Branch& branch : tree.branches) {
      count += std::ssize(branch.labels) - std::ranges::count(branch.labels, kMasked);
    }
  }
  return count;
}

}  // namespace treadle
