#include "sampler/batcher.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace treadle {
namespace {

struct Outcome {
  std::map<int64_t, std::vector<Tokens>> completions;
  int64_t tokens_computed = 0;
};

// A stand-in for the model, whose draw depends on every token that it can see in the cache. A page
// that is shared wrongly or reused too early changes what comes out.
Outcome run(const std::vector<Tokens>& prompts, const SamplingOptions& options, int64_t slots) {
  Batcher batcher(prompts, options, /*position_limit=*/60, slots);
  Tokens cache(batcher.cache_slots());
  Outcome outcome;
  while (batcher.has_work()) {
    batcher.next_batch();  // As if cancelled.
    const DecodeBatch batch = batcher.next_batch();
    EXPECT_LE(std::ssize(batch.tokens), options.micro_batch_tokens);
    if (batch.tokens.empty()) throw std::logic_error("no progress");
    outcome.tokens_computed += std::ssize(batch.tokens);
    for (size_t i = 0; i < batch.tokens.size(); ++i) cache.at(batch.slots[i]) = batch.tokens[i];

    std::vector<uint32_t> hashes(batch.tokens.size());
    for (const AttentionSegment& segment : batch.layout) {
      const int32_t last = segment.queries.end() - 1;
      EXPECT_EQ(batch.positions[last], segment.num_keys() - 1);
      for (RowRange range : segment.keys) {
        for (int32_t slot = range.begin; slot < range.end(); ++slot) {
          hashes[last] = hashes[last] * 31 + cache.at(slot) + 1;
        }
      }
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
    const Outcome tight = run(prompts, options, up_to(300));
    EXPECT_EQ(tight.completions, roomy.completions) << "seed " << seed;
    EXPECT_EQ(tight.tokens_computed, needed);
  }
}

}  // namespace
}  // namespace treadle
