#include "train/trainer.h"

#include "base/settings.h"
#include "engine/score.h"
#include "models/heads.h"
#include "objectives/auxiliary.h"
#include "passes/remove_dead_nodes.h"

namespace treadle {
namespace {

constexpr const char* kOptimizerFile = "optimizer.safetensors";

// Whether the way to the logits gives a row the same bits in any batch.
bool computes_rows_alike(const Model& model) {
  Graph graph = sampling_graph(model.definition());
  remove_dead_nodes(graph);
  return model.backend().is_invariant(graph);
}

}  // namespace

Trainer::Compiled::Compiled(Loss loss, LossGraph graph, Program program, const Model& model,
                            const Optimizer& optimizer)
    : loss(std::move(loss)),
      graph(std::move(graph)),
      inputs(this->graph.graph),
      updater(program, model, optimizer),
      runner(std::move(program.stages), model.run_context(), &optimizer.gradients()) {}

Trainer::Trainer(std::shared_ptr<Model> model, const TrainerOptions& options)
    : model_(std::move(model)),
      options_(options),
      optimizer_(model_, options.optimizer),
      routers_(find_routers(model_->definition().graph, model_->definition().num_layers)),
      is_invariant_(computes_rows_alike(*model_)) {
  require_positive("micro_batch_tokens", options.micro_batch_tokens);
  require_not_negative("keep_bytes", options.keep_bytes);
}

Program Trainer::compile(const LossGraph& graph, const KeptNodes* kept) const {
  const RankPlacement& placement = model_->placement();
  return compile_training(objective_of(graph), model_->definition(), placement.partition,
                          placement.rank, options_.recompute, kept);
}

void Trainer::begin(const Loss& loss, bool replays) {
  model_->require_whole();
  if (pending_.closed)
    throw InputError("optim_step must follow the forward_backward that was marked as last");
  if (pending_.started && compiled_->loss != loss)
    throw InputError("the calls before one optim_step must all use the same loss");
  // A graph that replays serves for sequences without routing too.
  if (!compiled_ || compiled_->loss != loss || (replays && !compiled_->replays)) {
    LossGraph graph = training_graph(model_->definition(), loss);
    if (replays) replay_routing(graph.graph, routers_);
    Program program = compile(graph);
    compiled_ =
        std::make_unique<Compiled>(loss, std::move(graph), std::move(program), *model_, optimizer_);
    compiled_->replays = replays;
  }
  pending_.started = true;
}

Coverage Trainer::coverage() const {
  return model_->definition().has_auxiliary_parts() ? Coverage::whole : Coverage::targets;
}

void Trainer::forward_backward(LossInputs inputs, const Loss& loss, const CallOptions& call) {
  model_->check(inputs.sequences);
  check_routing(inputs.sequences, routers_);
  begin(loss, std::ranges::any_of(inputs.sequences, [](const Sequence& sequence) {
          return sequence.routing.choices != nullptr;
        }));
  pending_.closed = call.last;
  pending_.measure_gap |= call.measure_gap;
  count_auxiliary_losses(inputs, model_->definition());
  pending_.tally.count(inputs);
  if (compiled_->graph.terms.empty() && coverage() == Coverage::targets)
    return compute(std::move(inputs.sequences), call.last);
  std::ranges::move(inputs.sequences, std::back_inserter(pending_.waiting));
}

void Trainer::compute(Sequences sequences, bool last) {
  model_->release_cache();
  Sequences needed, skipped;
  for (Sequence& sequence : sequences) {
    const bool is_needed = sequence.has_gradient || coverage() == Coverage::whole;
    pending_.has_gap |= is_needed && shows_gap(sequence) && sequence.targets() > 0;
    (is_needed ? needed : skipped).push_back(std::move(sequence));
  }
  std::vector<RankBatch> batches = batches_of(needed);
  // Their memory goes to the forward pass.
  if (kept_ && pending_.measure_gap) kept_->clear();
  if (feed_kept(batches)) return run(*compiled_->from_kept, batches, last);
  run(compiled_->runner, batches, last, needed);
  if (pending_.measure_gap && !pending_.has_gap)
    score_for_gap(std::move(skipped), compiled_->graph.sampled_at.value_or(1));
}

std::vector<RankBatch> Trainer::batches_of(std::span<const Sequence> sequences) const {
  const LossGraph& graph = compiled_->graph;
  std::vector<RankBatch> batches = pack_batches(
      model_->placement(), sequences, {options_.micro_batch_tokens, coverage(), graph.together});
  for (RankBatch& batch : batches) {
    compiled_->inputs.feed(batch, sequences);
    if (compiled_->replays) feed_routing(batch, sequences, routers_);
    if (coverage() == Coverage::whole) feed_auxiliary(batch);
    for (const auto& [name, weight] : graph.terms) {
      const double scale = weight * pending_.tally.divisor() / pending_.tally.divisor(name);
      batch.feed.inputs[name + ".scale"] = at::full({}, scale, at::kFloat);
    }
  }
  return batches;
}

bool Trainer::feed_kept(std::span<RankBatch> batches) {
  const bool can_keep = compiled_->graph.sampled_at && options_.keep_bytes > 0 &&
                        options_.recompute == Recompute::none &&
                        model_->placement().everyone.size() == 1 && is_invariant_ &&
                        coverage() == Coverage::targets && !compiled_->replays &&
                        !model_->definition().has_saved_rows();
  if (!can_keep) return false;
  if (!kept_) {
    kept_ = std::make_shared<KeptActivations>(find_kept_nodes(sampling_graph(model_->definition())),
                                              options_.keep_bytes);
  }
  model_->kept = kept_;
  if (pending_.measure_gap || !kept_->feed_trainer(model_->revision, batches)) return false;
  if (!compiled_->from_kept) {
    compiled_->from_kept.emplace(compile(compiled_->graph, &kept_->nodes()).stages,
                                 model_->run_context(), &optimizer_.gradients());
  }
  return true;
}

void Trainer::run(Runner& runner, std::span<const RankBatch> batches, bool last,
                  std::span<const Sequence> sequences) {
  std::vector<PassSpan> spans;
  RunHooks hooks{
      .on_results = [&](size_t index,
                        const TensorMap& results) { record(batches[index], results, sequences); },
      .spans = &spans};
  if (last) {
    hooks.on_last_gradient = [&](const std::string& name) {
      compiled_->updater.on_last_gradient(name);
    };
  }
  try {
    runner.run(batches, hooks);
  } catch (...) {
    // Half a backward pass cannot be taken back out of the sums.
    compiled_->updater.reset();
    optimizer_.zero_gradients();
    pending_ = {};
    throw;
  }
  pending_.times.add(spans, static_cast<int>(batches.size()));
}

void Trainer::record(const RankBatch& batch, const TensorMap& results,
                     std::span<const Sequence> sequences) {
  if (!model_->placement().counts_results()) return;
  pending_.tally.record(batch, results);
  pending_.biases.record(model_->definition(), results);
  if (sequences.empty() || !results.contains("logprobs")) return;
  const float* logprobs = results.at("logprobs").data_ptr<float>();
  for (size_t own = 0; own < batch.targets().size(); ++own) {
    const auto [sequence, index] = batch.whole.origins[batch.targets()[own]];
    if (shows_gap(sequences[sequence]))
      pending_.gap.record(sequences[sequence], index, logprobs[own]);
  }
}

bool Trainer::shows_gap(const Sequence& sequence) const {
  return sequence.weight_version == model_->version;
}

void Trainer::score_for_gap(Sequences sequences, double temperature) {
  std::erase_if(sequences, [&](const Sequence& s) { return !shows_gap(s) || s.targets() == 0; });
  if (sequences.empty()) return;
  pending_.has_gap = true;
  const TargetValues scored = score(*model_, sequences, {temperature, options_.micro_batch_tokens});
  if (model_->placement().rank != 0) return;
  for (size_t i = 0; i < sequences.size(); ++i) {
    for (int64_t target = 0; target < std::ssize(scored[i]); ++target)
      pending_.gap.record(sequences[i], target, scored[i][target]);
  }
}

void Trainer::finish_gradients() {
  if (pending_.tally.targets() == 0 || pending_.summed) return;
  compute(std::exchange(pending_.waiting, {}), /*last=*/true);
  compiled_->updater.finish_gradients();
  // One process has nothing to sum, and so can go on.
  if (model_->placement().everyone.size() > 1) pending_.closed = pending_.summed = true;
}

StepStats Trainer::optim_step(double lr) {
  require_not_negative("lr", lr);
  model_->require_whole();
  finish_gradients();
  if (kept_) kept_->clear();
  Pending step = std::exchange(pending_, {});
  const RankPlacement& placement = model_->placement();
  StepStats stats;
  if (step.started) stats = {step.tally.finish(placement, compiled_->graph.terms)};
  if (step.has_gap) stats.logprob_gap = step.gap.finish(placement);
  stats.pipeline = step.times.gather(placement);
  if (stats.target_tokens == 0) {
    stats.skipped = Skipped::no_targets;
    return stats;
  }

  stats.grad_norm = optimizer_.gradient_norm() / step.tally.divisor();
  if (std::isfinite(stats.loss) && std::isfinite(stats.grad_norm)) {
    optimizer_.step(lr, 1 / step.tally.divisor(), stats.grad_norm);
    compiled_->updater.gather_weights();
    step.biases.update(*model_);
    wait_for_device(model_->device());  // So that the update counts in its own step's time.
  } else {
    stats.skipped = Skipped::non_finite;
    optimizer_.zero_gradients();
  }
  return stats;
}

void Trainer::save_state(const Path& folder, bool with_base) const {
  model_->save_exact(folder, with_base);
  optimizer_.save(folder / kOptimizerFile);
}

void Trainer::load_state(const Path& folder) {
  optimizer_.load(folder / kOptimizerFile);
  model_->load_exact(folder);
}

TensorMap Trainer::gradients() {
  finish_gradients();
  TensorMap result;
  collect(model_->definition(), model_->placement(), {&optimizer_.gradient_shares()},
          [&](const auto& readers) {
            for (const StoredTensor* stored : optimizer_.trained_tensors()) {
              result[stored->name] = assemble(*stored, readers[0]) / pending_.tally.divisor();
            }
          });
  return result;
}

}  // namespace treadle
