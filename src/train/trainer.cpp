#include "train/trainer.h"

#include "base/settings.h"
#include "models/heads.h"
#include "passes/remove_dead_nodes.h"
#include "train/grpo_inputs.h"

namespace treadle {
namespace {

constexpr const char* kOptimizerFile = "optimizer.safetensors";

// Whether the way to the logits gives a row the same bits in any batch.
bool computes_rows_alike(const Model& model) {
  Graph graph = sampling_graph(model.definition(), ops::Sample(1, 0, 1));
  remove_dead_nodes(graph);
  return model.backend().is_invariant(graph);
}

}  // namespace

void Trainer::Mean::add(std::span<const float> values) {
  for (float value : values) sum += value;
  count += std::ssize(values);
}

std::optional<double> Trainer::Mean::value() const {
  return count == 0 ? std::nullopt : std::optional(sum / count);
}

void Trainer::Tally::sum_over_ranks(const RankPlacement& placement) {
  const std::array terms = {&loss,        &computed_tokens, &kl.sum,   &kl.count,
                            &clipped.sum, &gap.sum,         &gap.count};
  const Tensor list = at::empty({std::ssize(terms)}, at::kDouble);
  std::ranges::transform(terms, list.data_ptr<double>(), [](const double* term) { return *term; });
  placement.reduce(list, "summing the step's metrics");
  for (size_t i = 0; i < terms.size(); ++i) *terms[i] = list.data_ptr<double>()[i];
  if (gap.count == 0) return;
  const Tensor largest = at::full({1}, largest_gap, at::kDouble);
  placement.reduce(largest, "finding the largest log-prob gap", Reducer::max);
  largest_gap = std::isnan(gap.sum) ? NAN : largest.item<double>();
}

Trainer::Compiled::Compiled(Program program, const Model& model, const Optimizer& optimizer)
    : updater(program, model, optimizer),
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

void Trainer::begin(const std::optional<GrpoLoss>& loss, bool replays) {
  model_->require_whole();
  if (pending_.closed)
    throw InputError("optim_step must follow the forward_backward that was marked as last");
  if (pending_.started && pending_.grpo != loss) {
    throw InputError("the calls before one optim_step must all use the same loss");
  }
  // A graph that replays serves for groups without routing too.
  if (!compiled_ || compiled_->loss != loss || (replays && !compiled_->replays)) {
    const ModelDefinition& definition = model_->definition();
    const RankPlacement& placement = model_->placement();
    Objective objective = loss ? grpo_objective(definition, *loss) : sft_objective(definition);
    if (replays) replay_routing(objective.graph, routers_);
    compiled_ = std::make_unique<Compiled>(
        compile_training(std::move(objective), definition, placement.partition, placement.rank,
                         options_.recompute),
        *model_, optimizer_);
    compiled_->loss = loss;
    compiled_->replays = replays;
  }
  pending_.started = true;
  pending_.grpo = loss;
}

Coverage Trainer::coverage() const {
  return model_->definition().has_auxiliary_parts() ? Coverage::whole : Coverage::targets;
}

bool Trainer::can_keep_activations() const {
  return options_.keep_bytes > 0 && options_.recompute == Recompute::none &&
         model_->placement().everyone.size() == 1 && is_invariant_ &&
         coverage() == Coverage::targets && !compiled_->replays;
}

bool Trainer::feed_kept(std::span<RankBatch> batches, const GrpoLoss& loss) {
  if (!can_keep_activations()) return false;
  const ModelDefinition& definition = model_->definition();
  if (!kept_) {
    kept_ = std::make_shared<KeptActivations>(
        find_kept_nodes(definition.graph, definition.hidden, definition.head), options_.keep_bytes);
  }
  model_->kept = kept_;
  if (pending_.measure_gap || !kept_->feed_trainer(model_->revision, batches)) return false;
  if (!compiled_->from_kept) {
    const RankPlacement& placement = model_->placement();
    Program program =
        compile_training(grpo_objective(definition, loss), definition, placement.partition,
                         placement.rank, options_.recompute, &kept_->nodes());
    compiled_->from_kept.emplace(std::move(program.stages), model_->run_context(),
                                 &optimizer_.gradients());
  }
  return true;
}

void Trainer::run(Runner& runner, std::vector<RankBatch>& batches, bool last,
                  std::span<const Group> groups) {
  if (coverage() == Coverage::whole) {
    for (RankBatch& batch : batches)
      pending_.auxiliary.feed(model_->definition(), batch, pending_.divisor);
  }
  std::vector<PassSpan> spans;
  RunHooks hooks{
      .on_results = [&](size_t index,
                        const TensorMap& results) { record(batches[index], results, groups); },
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
                     std::span<const Group> groups) {
  if (!model_->placement().counts_results()) return;
  pending_.auxiliary.record(model_->definition(), results);
  if (!results.contains("loss")) return;
  Tally& tally = pending_.tally;
  tally.loss += results.at("loss").item<double>();
  tally.computed_tokens += static_cast<double>(batch.rows().size());
  if (!pending_.grpo) return;
  if (pending_.grpo->beta != 0) tally.kl.add(elements<float>(results.at("kl")));
  tally.clipped.add(elements<float>(results.at("clipped")));
  if (groups.empty()) return;
  const float* logprob = results.at("logprobs").data_ptr<float>();
  for (int32_t target : batch.targets()) {
    const auto [tree, branch, offset] = batch.whole.origins[target];
    record_gap(groups[tree], branch, offset, *logprob++);
  }
}

void Trainer::forward_backward(std::span<const Example> examples, bool last) {
  const std::vector<Tree> trees = as_trees(*model_, examples);
  begin(std::nullopt, /*replays=*/false);
  pending_.closed = last;
  const int64_t targets = count_targets(trees);
  pending_.stats.target_tokens += targets;
  pending_.divisor += targets;
  for (const Example& example : examples) pending_.stats.tokens += std::ssize(example.ids);
  if (coverage() == Coverage::targets) return compute(examples, last);
  pending_.auxiliary.count(trees);
  pending_.examples.insert(pending_.examples.end(), examples.begin(), examples.end());
}

void Trainer::compute(std::span<const Example> examples, bool last) {
  std::vector<RankBatch> batches = pack_batches(model_->placement(), as_trees(*model_, examples),
                                                options_.micro_batch_tokens, coverage());
  for (RankBatch& batch : batches) {
    batch.feed_by_target("weights", std::vector<float>(batch.whole.targets.size(), 1));
  }
  run(compiled_->runner, batches, last);
}

bool Trainer::shows_gap(const Group& group, int64_t member) const {
  return group.weight_version == model_->version && !group.completions[member].logprobs.empty();
}

void Trainer::record_gap(const Group& group, int64_t member, int64_t offset, float logprob) {
  if (!shows_gap(group, member)) return;
  const float gap = std::abs(logprob - group.completions[member].logprobs[offset]);
  pending_.tally.gap.add({&gap, 1});
  pending_.tally.largest_gap = std::max<double>(pending_.tally.largest_gap, gap);
}

std::vector<Tree> Trainer::masked_trees(std::span<const Group> groups, const GrpoLoss& loss) const {
  std::vector<Tree> trees = as_trees(*model_, groups);
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < groups[g].completions.size(); ++c) {
      const bool cut = groups[g].completions[c].finish_reason == FinishReason::length;
      if (cut && loss.mask_truncated_completions) trees[g].branches[c].labels = {};
    }
  }
  return trees;
}

void Trainer::forward_backward(std::span<const Group> groups, const GrpoLoss& loss,
                               bool measure_gap, bool last) {
  const std::vector<Tree> trees = masked_trees(groups, loss);
  check_groups(groups, loss, routers_);
  begin(loss, std::ranges::any_of(groups, [](const Group& g) { return !g.routing.empty(); }));
  pending_.closed = last;
  pending_.measure_gap |= measure_gap;
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < groups[g].completions.size(); ++c) {
      const Completion& completion = groups[g].completions[c];
      const int64_t targets = std::ssize(trees[g].branches[c].labels);
      pending_.stats.tokens += std::ssize(groups[g].prompt) + std::ssize(completion.ids);
      pending_.stats.target_tokens += targets;
      switch (loss.loss_type) {
        case LossType::dapo: pending_.divisor += targets; break;
        case LossType::grpo: pending_.divisor += 1; break;
        case LossType::dr_grpo: pending_.divisor += loss.max_completion_length; break;
      }
      if (targets > 0) pending_.entropy.add(completion.entropy);
    }
  }
  if (coverage() == Coverage::targets) return compute(groups, loss, last);
  pending_.auxiliary.count(trees);
  pending_.groups.insert(pending_.groups.end(), groups.begin(), groups.end());
}

void Trainer::compute(std::span<const Group> groups, const GrpoLoss& loss, bool last) {
  std::vector<Tree> trees = masked_trees(groups, loss);
  const bool skips = loss.beta == 0 && coverage() == Coverage::targets;
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < groups[g].completions.size(); ++c) {
      Branch& branch = trees[g].branches[c];
      if (skips && groups[g].completions[c].advantage == 0) branch.labels = {};
      pending_.has_gap |= !branch.labels.empty() && shows_gap(groups[g], c);
    }
  }
  std::vector<RankBatch> batches =
      pack_batches(model_->placement(), trees, options_.micro_batch_tokens, coverage());
  for (RankBatch& batch : batches) {
    feed_policy_loss(batch, groups, loss);
    if (compiled_->replays) feed_routing(batch, groups, routers_);
  }
  // Their memory goes to the forward pass.
  if (kept_ && pending_.measure_gap) kept_->clear();
  if (feed_kept(batches, loss)) return run(*compiled_->from_kept, batches, last);
  run(compiled_->runner, batches, last, groups);

  if (!pending_.measure_gap || pending_.has_gap || groups.empty()) return;
  const TreeLogProbs scored =
      score(*model_, as_trees(*model_, groups), {loss.temperature, options_.micro_batch_tokens});
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < scored[g].size(); ++c) {
      pending_.has_gap |= shows_gap(groups[g], c);
      if (model_->placement().rank != 0) continue;
      for (size_t i = 0; i < scored[g][c].size(); ++i) record_gap(groups[g], c, i, scored[g][c][i]);
    }
  }
}

void Trainer::finish_gradients() {
  if (pending_.stats.target_tokens == 0 || pending_.summed) return;
  if (const std::optional<GrpoLoss> loss = pending_.grpo) {
    compute(std::exchange(pending_.groups, {}), *loss, /*last=*/true);
  } else {
    compute(std::exchange(pending_.examples, {}), /*last=*/true);
  }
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
  Tally& tally = step.tally;
  tally.sum_over_ranks(model_->placement());
  StepStats stats = step.stats;
  stats.pipeline = step.times.gather(model_->placement());
  stats.computed_tokens = static_cast<int64_t>(tally.computed_tokens);
  stats.entropy = step.entropy.value();
  stats.kl = tally.kl.value();
  stats.logprob_gap_mean = tally.gap.value();
  if (stats.logprob_gap_mean) stats.logprob_gap_max = tally.largest_gap;
  if (stats.target_tokens == 0) {
    stats.skipped = Skipped::no_targets;
    return stats;
  }

  step.auxiliary.sum_over_ranks(*model_);
  if (step.grpo) stats.clip_ratio = tally.clipped.sum / stats.target_tokens;
  stats.loss = tally.loss / step.divisor + step.auxiliary.weighted_loss(model_->definition());
  stats.auxiliary_losses = step.auxiliary.losses();
  stats.grad_norm = optimizer_.gradient_norm() / step.divisor;
  if (std::isfinite(stats.loss) && std::isfinite(stats.grad_norm)) {
    optimizer_.step(lr, 1 / step.divisor, stats.grad_norm);
    compiled_->updater.gather_weights();
    step.auxiliary.update_router_biases(*model_);
    wait_for_device(model_->device());  // So that the update counts in its own step's time.
  } else {
    stats.skipped = Skipped::non_finite;
    optimizer_.zero_gradients();
  }
  return stats;
}

void Trainer::save_state(const Path& folder) const {
  model_->save_exact(folder);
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
              result[stored->name] =
                  assemble(*stored, readers[0]) / std::max(pending_.divisor, 1.0);
            }
          });
  return result;
}

}  // namespace treadle
