#include "sampler/sampler.h"

#include <algorithm>
#include <numeric>

#include "base/settings.h"
#include "batch/symbols.h"
#include "models/heads.h"

namespace treadle {
namespace {

// Slots and positions are 32-bit.
constexpr int64_t kMaxSlots = int64_t{1} << 30;
constexpr int64_t kMaxGroupSize = int64_t{1} << 20;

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
class Drawn {
 public:
  Drawn(const DecodeBatch& batch, const Routers& routers, int64_t top)
      : draws_(std::ssize(batch.uniforms)),
        tokens_(std::ssize(batch.tokens)),
        routers_(routers),
        top_(top) {}

  int64_t length() const { return (3 + 2 * top_) * draws_ + tokens_ * routers_.width(); }
  void lie_in(const Tensor& list) {
    const std::vector<Tensor> parts = list.split_with_sizes(
        {draws_, draws_, draws_, draws_ * top_, draws_ * top_, tokens_ * routers_.width()});
    parts_ = {{"tokens", parts[0]},
              {"logprobs", parts[1].view(at::kFloat)},
              {"entropy", parts[2].view(at::kFloat)},
              {"top_ids", parts[3]},
              {"top_margins", parts[4].view(at::kFloat)}};
    routing_ = parts[5].view({tokens_, routers_.count, routers_.k});
  }

  void fill(const TensorMap& results) const {
    for (const auto& [name, part] : parts_) {
      if (results.contains(name)) part.copy_(results.at(name).flatten());
    }
    for (int64_t router = 0; router < routers_.count; ++router) {
      const auto found = results.find(routing_name(router));
      if (found != results.end()) routing_.select(1, router).copy_(found->second);
    }
  }

  std::span<const int32_t> routing() const { return elements<int32_t>(routing_); }
  std::vector<Draw> draws(const DecodeBatch& batch) const {
    const auto ints = [&](const char* name) { return elements<int32_t>(parts_.at(name)); };
    const auto floats = [&](const char* name) { return elements<float>(parts_.at(name)); };
    std::vector<Draw> draws(draws_);
    for (int64_t i = 0; i < draws_; ++i) {
      Draw& draw = draws[i] = {.token = ints("tokens")[i],
                               .logprob = floats("logprobs")[i],
                               .entropy = floats("entropy")[i]};
      if (!std::isfinite(draw.logprob)) {
        throw InputError(
            "cannot sample: the model's logits are not finite; its weights are damaged, "
            "or training has diverged and needs a lower optimizer.lr");
      }
      const auto temperature = static_cast<float>(batch.rules[i * ops::Sample::kRuleWidth]);
      for (int64_t j = i * top_; j < (i + 1) * top_; ++j)
        draw.top.emplace_back(ints("top_ids")[j],
                              draw.logprob + floats("top_margins")[j] / temperature);
    }
    return draws;
  }

 private:
  int64_t draws_, tokens_;
  Routers routers_;
  int64_t top_;
  TensorMap parts_;
  Tensor routing_;
};

}  // namespace

std::shared_ptr<Sampler> Sampler::of(Model& model, const SamplerOptions& options) {
  auto own = std::static_pointer_cast<Sampler>(model.sampler);
  if (own && own->options_ == options && !own->has_work()) return own;
  own.reset();
  model.sampler.reset();
  model.sampler = own = std::make_shared<Sampler>(model, options);
  return own;
}

Sampler::Sampler(Model& model, const SamplerOptions& options)
    : model_(model), options_(options), revision_(model.revision) {
  model.require_whole();
  require_positive("micro_batch_tokens", options.micro_batch_tokens);
  require_positive("max_sequences", options.max_sequences);
  require_positive("cache_bytes", options.cache_bytes.value_or(1));
  const ModelDefinition& definition = model.definition();
  require_setting(options.top_tokens >= 0 && options.top_tokens <= definition.vocab_size,
                  "top_tokens", options.top_tokens, "within the vocabulary");
  if (options.record_routing) routers_ = find_routers(definition.graph, definition.num_layers);
  Program program = compile(nullptr);
  caches_ = program.caches;
  stages_ = std::move(program.stages);
  const auto [slot_bytes, cache_bytes] = agree_on_cache(
      model, caches_, options.cache_bytes.value_or(default_cache_bytes(model.device())));
  for (int replica = 0; replica < model.placement().mesh().size(Axis::replicas); ++replica) {
    batchers_.emplace_back(options, definition.position_limit.value_or(kMaxSlots),
                           CacheSlots(slot_bytes, cache_bytes));
  }
}

Program Sampler::compile(const KeptNodes* kept) const {
  Graph graph = sampling_graph(model_.definition(), options_.top_tokens);
  record_routing(graph, routers_);
  const RankPlacement& placement = model_.placement();
  return compile_decoding(std::move(graph), placement.partition, placement.rank, kept);
}

void Sampler::check(const Request& request, std::string_view what) const {
  const SamplingSettings& s = request.settings;
  require_setting(s.n >= 1 && s.n <= kMaxGroupSize, "n", s.n,
                  fmt::format("from 1 to {}", kMaxGroupSize));
  require_positive("max_tokens", s.max_tokens);
  require_not_negative("temperature", s.temperature);
  require_not_negative("top_k", s.top_k);
  require_setting(s.top_p > 0 && s.top_p <= 1, "top_p", s.top_p, "above 0 and at most 1");
  require_setting(s.min_p >= 0 && s.min_p <= 1, "min_p", s.min_p, "from 0 to 1");
  if (request.prompt.empty()) throw InputError("{} is empty", what);
  model_.check_ids(request.prompt, what);
  model_.check_length(std::ssize(request.prompt) + 1, fmt::format("{} with one new token", what));
}

void Sampler::submit(int64_t id, Request request) {
  check(request, fmt::format("prompt {}", request.index));
  const size_t replica = request.affinity % batchers_.size();
  batchers_[replica].submit(id, std::move(request));
}

void Sampler::abort(int64_t id) {
  for (Batcher& batcher : batchers_) batcher.abort(id);
}

bool Sampler::has_work() const { return std::ranges::any_of(batchers_, &Batcher::has_work); }

void Sampler::clear_cache() {
  for (Batcher& batcher : batchers_) batcher.clear_cache();
  revision_ = model_.revision;
  recorder_.finish();
  keeping_runner_.reset();
}

void Sampler::keep_activations(const Recorder::Extent& extent) {
  // A tape must have every token of a sequence, also those that the cache would have spared.
  if (keeping_runner_ || !model_.kept.expired()) clear_cache();
  recorder_ = Recorder(model_.kept, model_.revision, extent);
  if (!recorder_.nodes()) return;
  keeping_runner_ =
      std::make_unique<Runner>(compile(recorder_.nodes()).stages, model_.run_context());
}

// Recordings hold the cache's addresses, so they last only as long as its memory. That stays once
// a whole update has shown that there is ample room beside it.
bool Sampler::should_keep_recordings() const {
  if (!fixed_steps_ || fixed_steps_->replays() == 0 || model_.samples_from_copies() ||
      model_.revision == first_revision_) {
    return false;
  }
  double bytes = peak_memory(model_.device());
  for (const CacheInput& cache : caches_)
    bytes += feed_.sizes.at(cache.pool()) * cache.slot_bytes();
  return bytes < 0.75 * total_memory(model_.device());
}

void Sampler::release() {
  clear_cache();
  if (should_keep_recordings()) return;
  fixed_steps_.reset();
  feed_ = {};
  if (model_.samples_from_copies()) runner_.reset();
}

void Sampler::take_weights() {
  if (revision_ != model_.revision) model_.samples_from_copies() ? release() : clear_cache();
  if (runner_) return;
  const TensorMap parts = model_.sampling_weights();
  RunContext context = model_.run_context();
  context.weights = &parts;
  runner_ = std::make_unique<Runner>(stages_, std::move(context));
}

void Sampler::grow_cache() {
  const Executor* lone = model_.backend().is_for_devices() ? runner_->lone_executor() : nullptr;
  Sizes sizes = batchers_[model_.placement().index(Axis::replicas)].cache_sizes();
  for (auto& [symbol, slots] : sizes) slots += lone ? 1 : 0;
  const auto is_as_large = [&](const auto& pool) {
    return feed_.sizes.contains(pool.first) && feed_.sizes.at(pool.first) == pool.second;
  };
  if (std::ranges::all_of(sizes, is_as_large)) return;
  double bytes = 0;
  for (const CacheInput& cache : caches_) bytes += sizes.at(cache.pool()) * cache.slot_bytes();
  require_memory(bytes, "the KV cache for completions of the length that is asked for",
                 model_.device());
  fixed_steps_.reset();
  for (const CacheInput& cache : caches_) {
    const Tensor larger = Arena::shared(model_.device())
                              ->allocate(cache.type.shape(sizes), scalar_type(cache.type.dtype()));
    Tensor& own = feed_.inputs[cache.name];
    if (own.defined()) larger.narrow(0, 0, own.size(0)).copy_(own);
    own = larger;
  }
  for (const auto& [symbol, slots] : sizes) feed_.sizes[symbol] = slots;
  if (!lone) return;
  Feed caches{.sizes = sizes};
  for (const CacheInput& cache : caches_) caches.inputs[cache.name] = feed_.inputs.at(cache.name);
  fixed_steps_ = std::make_unique<FixedSteps>(*lone, std::move(caches));
}

TensorMap Sampler::run(DecodeBatch& batch) {
  grow_cache();
  was_replayed_ = false;
  if (fixed_steps_ && FixedSteps::takes(batch)) {
    model_.require_whole();
    if (model_.cancel) throw Cancelled();
    const int64_t before = fixed_steps_->replays();
    TensorMap results = fixed_steps_->run(batch);
    was_replayed_ = fixed_steps_->replays() > before;
    return results;
  }
  // The tape's tables must not outlive it here.
  Feed feed = feed_;
  feed_decoding(feed, batch);
  recorder_.feed(feed, batch.tokens, batch.keys.at(0).slots, batch.draws);
  TensorMap all;
  const Feed* const own = &feed;
  (keeping_runner_ ? keeping_runner_ : runner_)
      ->run(std::span(&own, 1), {[&](size_t, const TensorMap& results) {
              all.insert(results.begin(), results.end());
            }});
  return all;
}

std::vector<Draw> Sampler::run_pass() {
  const RankPlacement& placement = model_.placement();
  std::vector<DecodeBatch> batches;
  std::vector<Drawn> drawn;
  std::vector<int64_t> lengths;
  for (Batcher& batcher : batchers_) {
    batches.push_back(batcher.next_batch());
    lengths.push_back(drawn.emplace_back(batches.back(), routers_, options_.top_tokens).length());
  }
  const Tensor list =
      at::zeros({std::accumulate(lengths.begin(), lengths.end(), int64_t{0})}, at::kInt);
  for (size_t replica = 0; const Tensor& part : list.split_with_sizes(lengths))
    drawn[replica++].lie_in(part);

  const int own = placement.index(Axis::replicas);
  const TensorMap results = run(batches[own]);
  if (placement.counts_results()) drawn[own].fill(results);
  placement.reduce(list, "collecting sampled tokens");
  recorder_.commit(std::ssize(batches[own].uniforms));
  only_decoded_ = std::ranges::none_of(batches, &DecodeBatch::has_prefill);

  std::vector<Draw> all;
  for (size_t replica = 0; replica < batchers_.size(); ++replica) {
    std::vector<Draw> draws = drawn[replica].draws(batches[replica]);
    batchers_[replica].accept(draws, drawn[replica].routing());
    std::ranges::move(draws, std::back_inserter(all));
  }
  return all;
}

std::vector<Draw> Sampler::step() {
  if (!has_work()) return {};
  take_weights();
  try {
    return run_pass();
  } catch (...) {
    clear_cache();  // Some layers may have moved on, and others not.
    throw;
  }
}

}  // namespace treadle
