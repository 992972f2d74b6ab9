#include "sampler/fixed_steps.h"

#include <bit>

#include "backends/gpu.h"
#include "batch/symbols.h"
#include "ops/experts.h"
#include "ops/head.h"

namespace treadle {
namespace {

// Finer buckets would save less than recording them costs.
constexpr uint64_t kLeastRows = 4, kLeastKeys = 256;

int64_t bucket_size(uint64_t count, uint64_t least) {
  return static_cast<int64_t>(std::bit_ceil(std::max(count, least)));
}

void pad(DecodeBatch& batch, int64_t rows, const Sizes& cache_sizes) {
  const auto spare = [&](const std::string& pool) {
    return static_cast<int32_t>(cache_sizes.at(pool) - 1);
  };
  for (auto row = static_cast<int32_t>(batch.tokens.size()); row < rows; ++row) {
    batch.tokens.push_back(0);
    batch.positions.push_back(0);
    for (auto& [window, keys] : batch.keys) {
      keys.slots.push_back(spare(for_window(symbols::kKeys, window)));
      keys.layout.push_back({{row, 1}, {{keys.slots.back(), 1}}});
    }
    batch.draws.add(row, 0);
    batch.uniforms.push_back(0);
    batch.rules.insert(batch.rules.end(), {1, 1, 1, 0});
  }
  if (batch.states_to.empty()) return;
  batch.states_from.resize(rows, -1);
  batch.states_to.resize(rows, spare(symbols::kStates));
}

// On some cards ATen's grouped product reads its offsets on the host.
bool can_replay_experts(const Executor& executor) {
  const std::optional<GpuModel> gpu = GpuModel::of(executor.device());
  const auto is_grouped = [](const Node& node) { return node.as<ops::GroupedLinear>() != nullptr; };
  const Backend& backend = executor.backend();
  return !gpu || gpu->has_grouped_products() ||
         backend.find("grouped_linear") != backend.fallback("grouped_linear") ||
         std::ranges::none_of(executor.graph().nodes(), is_grouped);
}

}  // namespace

void feed_decoding(Feed& feed, DecodeBatch& batch) {
  feed.inputs[inputs::kTokens] = to_tensor(batch.tokens);
  feed.inputs[inputs::kPositions] = to_tensor(batch.positions);
  feed.inputs[inputs::kStatesFrom] = to_tensor(batch.states_from);
  feed.inputs[inputs::kStatesTo] = to_tensor(batch.states_to);
  feed.inputs["uniforms"] = to_tensor(batch.uniforms);
  feed.inputs["rules"] =
      to_tensor(batch.rules).view({std::ssize(batch.uniforms), ops::Sample::kRuleWidth});
  feed.sizes[symbols::kTokens] = std::ssize(batch.tokens);
  for (auto& [window, keys] : batch.keys) {
    feed.inputs[for_window(inputs::kCacheSlots, window)] = to_tensor(keys.slots);
    (window == 0 ? feed.layout : feed.window_layouts[window]) = std::move(keys.layout);
  }
  feed.set_targets(batch.draws);
}

FixedSteps::FixedSteps(const Executor& executor, Feed caches)
    : executor_(&executor),
      caches_(std::move(caches)),
      recorder_(CudaGraphRecorder::make(executor.device())),
      records_(recorder_ && can_replay_experts(executor)) {}

FixedSteps::Bucket& FixedSteps::bucket_for(const DecodeBatch& batch) {
  const int64_t rows = std::ssize(batch.tokens);
  const int64_t max_keys = bucket_size(std::ranges::max(batch.positions) + 1, kLeastKeys);
  const auto [entry, is_new] = buckets_.try_emplace({rows, max_keys});
  Feed& feed = entry->second.feed;
  if (is_new) {
    feed = caches_;
    for (const auto& [window, keys] : batch.keys) {
      feed.key_tables[window] = KeyTable::for_decoding(
          rows, window == 0 ? max_keys : std::min(max_keys, window), executor_->device());
    }
  }
  return entry->second;
}

void FixedSteps::record(Bucket& bucket) {
  // A step is taken only once: until it is replayed, it leaves its recurrent states in the spare
  // slot.
  const Tensor states_to = bucket.feed.inputs.at(inputs::kStatesTo), meant = states_to.clone();
  if (states_to.numel() > 0) states_to.fill_(caches_.sizes.at(symbols::kStates) - 1);
  try {
    bucket.replay = recorder_->record([&] { executor_->run(bucket.feed); },
                                      [&] {
                                        const NoTransfers refusal;
                                        bucket.results = executor_->run(bucket.feed);
                                      });
  } catch (const NoTransfers::Refused&) {
    records_ = false;  // Some op has no kernel but its reference, as in fp32.
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    warn(fmt::format("decoding goes on without CUDA graphs; TREADLE_CUDA_GRAPHS=0 skips them: {}",
                     first_line(error)));
    records_ = false;
  }
  states_to.copy_(meant);
}

TensorMap FixedSteps::run(DecodeBatch batch) {
  const int64_t samples = std::ssize(batch.tokens);
  pad(batch, bucket_size(samples, kLeastRows), caches_.sizes);
  Bucket& bucket = bucket_for(batch);

  Feed now;
  feed_decoding(now, batch);
  for (const auto& [name, values] : now.inputs) {
    if (const auto [entry, is_new] = bucket.feed.inputs.try_emplace(name); is_new) {
      entry->second = to_device(values, executor_->device());
    } else {
      copy_to_device(entry->second, values);
    }
  }
  bucket.feed.sizes.merge(now.sizes);
  for (const auto& [window, table] : bucket.feed.key_tables) table.refill(now.layout_for(window));
  bucket.feed.layout = std::move(now.layout);
  bucket.feed.window_layouts = std::move(now.window_layouts);

  if (records_ && !bucket.replay) record(bucket);
  if (bucket.replay) {
    bucket.replay();
    ++replays_;
  }
  TensorMap results = on_host(bucket.replay ? bucket.results : executor_->run(bucket.feed));
  for (auto& [name, result] : results) result = result.narrow(0, 0, samples);
  return results;
}

}  // namespace treadle
