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

// The values of the graph's result `name`, on every rank.
TargetValues by_target(Model& model, Graph graph, const char* name,
                       std::span<const Sequence> sequences, int64_t micro_batch_tokens) {
  require_positive("micro_batch_tokens", micro_batch_tokens);
  model.check(sequences);
  const Type type = graph.type(graph.results().at(name));
  const int64_t width = type.rank() == 1 ? 1 : type.width();
  // Every target has a place in one list, which one rank fills.
  std::vector<int64_t> starts = {0};
  for (const Sequence& sequence : sequences)
    starts.push_back(starts.back() + sequence.targets() * width);
  const Tensor list = at::zeros({starts.back()}, at::kFloat);
  float* all = list.data_ptr<float>();

  run_forward(model, std::move(graph),
              pack_batches(model.placement(), sequences, {micro_batch_tokens}),
              [&](const RankBatch& batch, const TensorMap& results) {
                const float* next = results.at(name).data_ptr<float>();
                for (int32_t target : batch.targets()) {
                  const auto [sequence, index] = batch.whole.origins[target];
                  std::copy_n(next, width, all + starts[sequence] + index * width);
                  next += width;
                }
              });
  model.placement().reduce(list, "collecting the targets' results");

  TargetValues values;
  for (size_t i = 0; i < sequences.size(); ++i)
    values.emplace_back(all + starts[i], all + starts[i + 1]);
  return values;
}

}  // namespace

void run_forward(Model& model, Graph graph, std::span<const RankBatch> batches,
                 const std::function<void(const RankBatch&, const TensorMap&)>& take) {
  const RankPlacement& placement = model.placement();
  model.release_cache();
  Runner runner(
      compile_scoring(std::move(graph), model.definition(), placement.partition, placement.rank)
          .stages,
      model.run_context());
  while (!batches.empty()) {
    const auto wave =
        batches.first(std::min(batches.size(), wave_length(placement.partition.pipeline())));
    batches = batches.subspan(wave.size());
    runner.run(wave, {[&](size_t index, const TensorMap& results) {
                 if (!results.empty() && placement.counts_results()) take(wave[index], results);
               }});
  }
}

TargetValues score(Model& model, std::span<const Sequence> sequences, const ScoreOptions& options) {
  require_positive("temperature", options.temperature);
  return by_target(model,
                   scoring_graph(model.definition(), options.temperature, options.with_adapters),
                   "logprobs", sequences, options.micro_batch_tokens);
}

TargetValues hidden_states(Model& model, std::span<const Sequence> sequences,
                           int64_t micro_batch_tokens) {
  return by_target(model, teaching_graph(model.definition()), "states", sequences,
                   micro_batch_tokens);
}

}  // namespace treadle
