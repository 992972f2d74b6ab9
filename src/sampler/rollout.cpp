#include "sampler/rollout.h"

#include <algorithm>

#include "base/settings.h"
#include "batch/symbols.h"
#include "compiler/compile.h"
#include "models/heads.h"

namespace treadle {
namespace {

// Slots and positions are 32-bit.
constexpr int64_t kMaxSlots = int64_t{1} << 30;
constexpr int64_t kMaxGroupSize = int64_t{1} << 20;

void check(const Model& model, const std::vector<Tokens>& prompts, const SamplingOptions& options) {
  require_setting(options.n >= 1 && options.n <= kMaxGroupSize, "n", options.n,
                  fmt::format("from 1 to {}", kMaxGroupSize));
  require_positive("max_tokens", options.max_tokens);
  require_not_negative("temperature", options.temperature);
  require_not_negative("top_k", options.top_k);
  require_setting(options.top_p > 0 && options.top_p <= 1, "top_p", options.top_p,
                  "above 0 and at most 1");
  require_positive("micro_batch_tokens", options.micro_batch_tokens);
  require_positive("max_sequences", options.max_sequences);
  require_positive("cache_bytes", options.cache_bytes.value_or(1));
  for (size_t i = 0; i < prompts.size(); ++i) {
    const std::string what = "prompt " + std::to_string(options.first_index + i);
    if (prompts[i].empty()) throw InputError("{} is empty", what);
    model.check_ids(prompts[i], what);
    model.check_length(std::ssize(prompts[i]) + 1, what + " with one new token");
  }
}

int64_t default_cache_bytes(Device device) {
  return device.is_cuda() ? static_cast<int64_t>(total_memory(device) / 4) : int64_t{2} << 30;
}

// Every rank must come to the same numbers of slots, so each takes the dearest and the least room.
std::pair<SlotBytes, double> agree_on_cache(const Model& model, std::span<const CacheInput> caches,
                                            int64_t cache_bytes) {
  SlotBytes slot_bytes = SlotBytes::of(model.definition().graph);
  const std::map<std::string, double*> pools = slot_bytes.by_symbol();
  for (const CacheInput& cache : caches) *pools.at(cache.pool()) += cache.slot_bytes();
  std::vector<double> own = {-static_cast<double>(cache_bytes)};
  for (const auto& [symbol, bytes] : pools) own.push_back(*bytes);
  const Tensor agreed =
      model.placement().reduce(to_tensor(own), "sizing the KV cache", Reducer::max);
  const double* next = agreed.data_ptr<double>();
  const double room = -*next;
  for (const auto& [symbol, bytes] : pools) *bytes = *++next;
  return {slot_bytes, room};
}

// One pass's results for one replica, as views of a list of integers. One rank fills each element
// and the others leave it at zero, so that a sum over the ranks carries its bits to all.
struct Drawn {
  static int64_t length(const DecodeBatch& batch, const Routers& routers) {
    return 3 * std::ssize(batch.uniforms) + std::ssize(batch.tokens) * routers.width();
  }

  Drawn(const Tensor& list, const DecodeBatch& batch, const Routers& routers) {
    const int64_t draws = std::ssize(batch.uniforms);
    tokens = list.narrow(0, 0, draws);
    logprobs = list.narrow(0, draws, draws).view(at::kFloat);
    entropy = list.narrow(0, 2 * draws, draws).view(at::kFloat);
    routing = list.slice(0, 3 * draws).view({std::ssize(batch.tokens), routers.count, routers.k});
  }

  void fill(const TensorMap& results) const {
    if (results.contains("tokens")) {
      tokens.copy_(results.at("tokens"));
      logprobs.copy_(results.at("logprobs"));
      entropy.copy_(results.at("entropy"));
    }
    for (int64_t router = 0; router < routing.size(1); ++router) {
      const auto found = results.find(routing_name(router));
      if (found != results.end()) routing.select(1, router).copy_(found->second);
    }
  }

  Tensor tokens, logprobs, entropy, routing;
};

}  // namespace

Rollout::Rollout(std::shared_ptr<Model> model, std::vector<Tokens> prompts,
                 const SamplingOptions& options)
    : model_(std::move(model)), version_(model_->version), revision_(model_->revision) {
  model_->require_whole();
  check(*model_, prompts, options);
  const ModelDefinition& definition = model_->definition();
  const RankPlacement& placement = model_->placement();
  Graph graph = sampling_graph(
      definition, options.temperature == 0
                      ? ops::Sample(1, 1, 1)
                      : ops::Sample(options.temperature, options.top_k, options.top_p));
  if (options.record_routing) routers_ = find_routers(graph, definition.num_layers);
  record_routing(graph, routers_);
  recorder_ = Recorder(model_->kept, revision_, prompts, 1.0 * options.n * options.max_tokens);
  Program program =
      compile_decoding(std::move(graph), placement.partition, placement.rank, recorder_.nodes());
  runner_ = std::make_unique<Runner>(std::move(program.stages), model_->run_context());

  const auto [slot_bytes, cache_bytes] = agree_on_cache(
      *model_, program.caches, options.cache_bytes.value_or(default_cache_bytes(model_->device())));
  has_states_ = slot_bytes.state.has_value();
  const int replicas = placement.mesh().size(Axis::replicas);
  for (int replica = 0; replica < replicas; ++replica) {
    std::vector<Tokens> own;
    for (size_t i = replica; i < prompts.size(); i += replicas)
      own.push_back(std::move(prompts[i]));
    SamplingOptions own_options = options;
    own_options.first_index += replica;
    batchers_.emplace_back(std::move(own), own_options,
                           definition.position_limit.value_or(kMaxSlots), slot_bytes, cache_bytes,
                           replicas);
  }

  const Executor* lone = model_->backend().is_for_devices() ? runner_->lone_executor() : nullptr;
  feed_.sizes = batchers_[placement.index(Axis::replicas)].cache_sizes();
  for (auto& [symbol, slots] : feed_.sizes) slots += lone ? 1 : 0;
  double bytes = 0;
  for (const CacheInput& cache : program.caches)
    bytes += feed_.sizes.at(cache.pool()) * cache.slot_bytes();
  require_memory(bytes,
                 fmt::format("the KV cache for completions of {} tokens", options.max_tokens),
                 model_->device());
  for (const CacheInput& cache : program.caches) {
    feed_.inputs[cache.name] =
        Arena::shared(model_->device())
            ->allocate(cache.type.shape(feed_.sizes), scalar_type(cache.type.dtype()));
  }
  if (lone) fixed_steps_ = std::make_unique<FixedSteps>(*lone, feed_);
}

void Rollout::run_batch() {
  if (model_->revision != revision_) {
    throw InputError("the weights changed while sampling; finish the rollout before optim_step");
  }
  if (spoiled_) {
    throw InputError("sampling was interrupted, and recurrent layers cannot go back; sample anew");
  }
  const double began = monotonic_seconds();
  const RankPlacement& placement = model_->placement();
  std::vector<DecodeBatch> batches;
  std::vector<int64_t> starts = {0};
  for (Batcher& batcher : batchers_) {
    batches.push_back(batcher.next_batch());
    starts.push_back(starts.back() + Drawn::length(batches.back(), routers_));
  }
  const Tensor list = at::zeros({starts.back()}, at::kInt);
  const auto drawn_by = [&](size_t replica) {
    return Drawn(list.slice(0, starts[replica], starts[replica + 1]), batches[replica], routers_);
  };

  const int own = placement.index(Axis::replicas);
  DecodeBatch& batch = batches[own];
  const auto take = [&](size_t, const TensorMap& results) {
    if (placement.counts_results()) drawn_by(own).fill(results);
  };
  spoiled_ = has_states_;
  if (fixed_steps_ && FixedSteps::takes(batch)) {
    if (model_->cancel) throw Cancelled();
    take(0, fixed_steps_->run(batch));
    replayed_steps_ = fixed_steps_->replays();
  } else {
    feed_decoding(feed_, batch);
    recorder_.feed(feed_, batch.tokens, batch.keys.at(0).slots, batch.draws);
    const Feed* const feed = &feed_;
    runner_->run(std::span(&feed, 1), {take});
  }
  placement.reduce(list, "collecting sampled tokens");
  recorder_.commit(std::ssize(batch.uniforms));

  for (size_t replica = 0; replica < batchers_.size(); ++replica) {
    const Drawn drawn = drawn_by(replica);
    const std::span<float> logprobs = elements<float>(drawn.logprobs);
    if (!std::ranges::all_of(logprobs, [](float x) { return std::isfinite(x); })) {
      throw InputError(
          "cannot sample: the model's logits are not finite; its weights are damaged, "
          "or training has diverged and needs a lower optimizer.lr");
    }
    batchers_[replica].accept(elements<int32_t>(drawn.tokens), logprobs,
                              elements<float>(drawn.entropy), elements<int32_t>(drawn.routing));
  }
  spoiled_ = false;
  if (std::ranges::none_of(batches, &DecodeBatch::has_prefill))
    decode_seconds_ += monotonic_seconds() - began;
}

bool Rollout::has_work() const { return std::ranges::any_of(batchers_, &Batcher::has_work); }

std::optional<Group> Rollout::pop_finished() {
  for (Batcher& batcher : batchers_) {
    if (std::optional<Group> group = batcher.pop_finished()) return group;
  }
  return std::nullopt;
}

std::optional<Group> Rollout::next() {
  std::optional<Group> group = pop_finished();
  while (!group && has_work()) {
    run_batch();
    group = pop_finished();
  }
  if (!has_work()) {
    fixed_steps_.reset();
    feed_ = {};
    recorder_.finish();
  }
  if (group) group->weight_version = version_;
  return group;
}

std::vector<Group> Rollout::finish() {
  std::vector<Group> groups;
  while (std::optional<Group> group = next()) groups.push_back(std::move(*group));
  std::ranges::sort(groups, {}, &Group::index);
  return groups;
}

}  // namespace treadle
