#include "sampler/fixed_steps.h"

#include <bit>

#include "backends/gpu.h"
#include "batch/symbols.h"
#include "ops/experts.h"

namespace treadle {
namespace {

// Finer buckets would save less than recording them costs.
constexpr uint64_t kLeastRows = 4, kLeastKeys = 256;

int64_t bucket_size(uint64_t count, uint64_t least) {
  return static_cast<int64_t>(std::bit_ceil(std::max(count, least)));
}

void pad(DecodeBatch& batch, int64_t rows, int32_t spare_slot) {
  for (auto row = static_cast<int32_t>(batch.tokens.size()); row < rows; ++row) {
    batch.tokens.push_back(0);
    batch.positions.push_back(0);
    batch.slots.push_back(spare_slot);
    batch.layout.push_back({{row, 1}, {{spare_slot, 1}}});
    batch.draws.add(row, 0);
    batch.uniforms.push_back(0);
  }
}

// Elsewhere ATen's grouped product reads its offsets on the host.
bool can_replay_experts(const Executor& executor) {
  const std::optional<GpuModel> gpu = GpuModel::of(executor.device());
  const auto is_grouped = [](const Node& node) { return node.as<ops::GroupedLinear>() != nullptr; };
  return !gpu || gpu->has_grouped_products() ||
         std::ranges::none_of(executor.graph().nodes(), is_grouped);
}

}  // namespace

void feed_decoding(Feed& feed, DecodeBatch& batch) {
  feed.inputs[inputs::kTokens] = to_tensor(batch.tokens);
  feed.inputs[inputs::kPositions] = to_tensor(batch.positions);
  feed.inputs[inputs::kCacheSlots] = to_tensor(batch.slots);
  feed.inputs["uniforms"] = to_tensor(batch.uniforms);
  feed.sizes[symbols::kTokens] = std::ssize(batch.tokens);
  feed.layout = std::move(batch.layout);
  feed.set_targets(batch.draws);
}

FixedSteps::FixedSteps(const Executor& executor, Feed caches)
    : executor_(&executor),
      caches_(std::move(caches)),
      recorder_(CudaGraphRecorder::make(executor.device())),
      records_(recorder_ && can_replay_experts(executor)) {}

FixedSteps::Bucket& FixedSteps::bucket_for(int64_t rows, int64_t max_keys) {
  Bucket& bucket = buckets_[{rows, max_keys}];
  if (!bucket.feed.key_table) {
    bucket.feed = caches_;
    bucket.feed.key_table = KeyTable::for_decoding(rows, max_keys, executor_->device());
  }
  return bucket;
}

void FixedSteps::record(Bucket& bucket) {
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
}

TensorMap FixedSteps::run(DecodeBatch batch) {
  const int64_t samples = std::ssize(batch.tokens), rows = bucket_size(samples, kLeastRows);
  Bucket& bucket = bucket_for(rows, bucket_size(std::ranges::max(batch.positions) + 1, kLeastKeys));
  pad(batch, rows, static_cast<int32_t>(caches_.sizes.at(symbols::kKeys) - 1));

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
  bucket.feed.key_table->refill(now.layout);
  bucket.feed.layout = std::move(now.layout);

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
