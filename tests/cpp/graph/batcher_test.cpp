#include "sampler/batcher.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "batch/symbols.h"

namespace treadle {
namespace {

struct Outcome {
  std::map<int64_t, std::vector<Tokens>> completions;
  int64_t tokens_computed = 0;
};

uint32_t mix(uint32_t hash, int32_t token) { return hash * 31 + token + 1; }

// A stand-in for the model, with a full layer, two windows and a recurrent state. Its draw depends
// on all that those see. A page that is shared wrongly or reused too early changes what comes out.
Outcome run(const std::vector<Tokens>& prompts, const SamplingOptions& options, double bytes) {
  const SlotBytes slot_bytes{{{0, 1}, {3, 1}, {20, 1}}, /*state=*/8};
  Batcher batcher(prompts, options, /*position_limit=*/60, slot_bytes, bytes);
  std::map<int64_t, Tokens> caches;
  for (const auto& [window, each] : slot_bytes.keys) {
    caches[window].resize(batcher.cache_sizes().at(for_window(symbols::kKeys, window)));
  }
  std::vector<uint32_t> states(batcher.cache_sizes().at(symbols::kStates));
  Outcome outcome;
  while (batcher.has_work()) {
    batcher.next_batch();  // As if cancelled.
    const DecodeBatch batch = batcher.next_batch();
    EXPECT_LE(std::ssize(batch.tokens), options.micro_batch_tokens);
    if (batch.tokens.empty()) throw std::logic_error("no progress");
    outcome.tokens_computed += std::ssize(batch.tokens);

    std::vector<uint32_t> hashes(batch.tokens.size());
    for (const auto& [window, keys] : batch.keys) {
      Tokens& cache = caches.at(window);
      for (size_t i = 0; i < batch.tokens.size(); ++i) cache.at(keys.slots[i]) = batch.tokens[i];
      const int64_t count = window == 0 ? 60 : window;
      const std::vector<int32_t> seen = last_key_rows(keys.layout, count);
      for (size_t i = 0; i < seen.size(); ++i) {
        if (seen[i] >= 0) hashes[i / count] = mix(hashes[i / count], cache.at(seen[i]));
      }
    }
    for (const AttentionSegment& segment : batch.keys.at(0).layout) {
      const RowRange rows = segment.queries;
      EXPECT_EQ(batch.positions[rows.end() - 1], segment.num_keys() - 1);
      uint32_t state =
          batch.states_from[rows.begin] < 0 ? 0 : states.at(batch.states_from[rows.begin]);
      for (int32_t row = rows.begin; row < rows.end(); ++row)
        hashes[row] += state = mix(state, batch.tokens[row]);
      states.at(batch.states_to[rows.begin]) = state;
    }
    Tokens drawn;
    for (size_t i = 0; i < batch.uniforms.size(); ++i) {
      const uint32_t hash = hashes[batch.draws.rows[batch.draws.row_of[i]]];
      drawn.push_back((hash + static_cast<uint32_t>(batch.uniforms[i] * 1000)) % 23);
    }
    const std::vector<float> zeros(drawn.size());
    batcher.accept(drawn, zeros, zeros);
    while (const std::optional<Group> group = batcher.pop_finished()) {
      for (const Completion& completion : group->completions) {
        outcome.completions[group->index].push_back(completion.ids);
      }
    }
  }
  return outcome;
}

TEST(Batcher, LimitsChangeNoSampleAndNoTokenIsComputedTwice) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](uint32_t most) { return static_cast<int64_t>(1 + random() % most); };
    std::vector<Tokens> prompts(up_to(6));
    for (Tokens& prompt : prompts) {
      prompt.resize(up_to(59));
      for (int32_t& id : prompt) id = up_to(22);
    }
    SamplingOptions options{.n = up_to(5), .max_tokens = up_to(40), .stop_tokens = {0}};
    const Outcome roomy = run(prompts, options, 1 << 20);

    int64_t needed = 0;
    for (size_t i = 0; i < prompts.size(); ++i) {
      needed += std::ssize(prompts[i]);
      ASSERT_EQ(roomy.completions.at(i).size(), options.n);
      for (const Tokens& ids : roomy.completions.at(i)) {
        needed += std::ssize(ids) - 1;
        EXPECT_LE(prompts[i].size() + ids.size(), 60);
      }
    }
    options.max_sequences = up_to(8);
    options.micro_batch_tokens = up_to(30);
    const Outcome tight = run(prompts, options, up_to(1500));
    EXPECT_EQ(tight.completions, roomy.completions) << "seed " << seed;
    EXPECT_EQ(tight.tokens_computed, needed);
  }
}

}  // namespace
}  // namespace treadle
