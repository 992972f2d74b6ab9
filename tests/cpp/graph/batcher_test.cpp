#include "sampler/batcher.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "batch/symbols.h"

namespace treadle {
namespace {

uint32_t mix(uint32_t hash, int32_t token) { return hash * 31 + token + 1; }

const SlotBytes kFull{{{0, 1}}}, kWindows{{{0, 1}, {3, 1}, {20, 1}}};
const SlotBytes kHybrid{{{0, 1}, {3, 1}, {20, 1}}, /*state=*/8};
constexpr int64_t kPositions = 120;

// A stand-in for the model, whose draw depends on all that its layers see. A page that is shared
// wrongly or reused too early changes what comes out. A token is its own routing.
class StandIn {
 public:
  StandIn(const SlotBytes& layers, const SamplerOptions& options, double bytes)
      : batcher(options, kPositions, CacheSlots(layers, bytes)), options_(options) {}

  Batcher batcher;
  std::map<std::pair<int64_t, int64_t>, Tokens> completions;  // By request and member.
  int64_t tokens_computed = 0;

  void submit(int64_t id, const Request& request) {
    prompts_[id] = request.prompt;
    batcher.submit(id, request);
  }
  void finish() {
    while (batcher.has_work()) step();
  }
  void step(bool fails = false) {
    const DecodeBatch batch = batcher.next_batch();
    EXPECT_LE(std::ssize(batch.tokens), options_.micro_batch_tokens);
    if (batch.tokens.empty() && batcher.has_work()) throw std::logic_error("no progress");
    tokens_computed += std::ssize(batch.tokens);
    const std::vector<uint32_t> hashes = compute(batch);
    if (fails) return batcher.clear_cache();
    std::vector<Draw> draws;
    for (size_t i = 0; i < batch.uniforms.size(); ++i) {
      const uint32_t hash =
          hashes[batch.draws.rows[i]] + static_cast<uint32_t>(batch.uniforms[i] * 1000);
      draws.push_back({.token = static_cast<int32_t>(hash % 23)});
    }
    batcher.accept(draws, batch.tokens);
    for (const Draw& draw : draws) {
      Tokens& ids = completions[{draw.request, draw.member}];
      if (draw.finish) {
        Tokens fed = prompts_.at(draw.request);
        fed.insert(fed.end(), ids.begin(), ids.end());
        EXPECT_TRUE(std::ranges::equal(draw.routing, fed));
        EXPECT_LT(std::ssize(fed), kPositions);
      }
      ids.push_back(draw.token);
    }
  }

 private:
  std::vector<uint32_t> compute(const DecodeBatch& batch) {
    const Sizes sizes = batcher.cache_sizes();
    std::vector<uint32_t> hashes(batch.tokens.size());
    for (const auto& [window, keys] : batch.keys) {
      Tokens& cache = caches_[window];
      cache.resize(sizes.at(for_window(symbols::kKeys, window)));
      for (size_t i = 0; i < batch.tokens.size(); ++i) cache.at(keys.slots[i]) = batch.tokens[i];
      const int64_t count = window == 0 ? kPositions : window;
      const std::vector<int32_t> seen = last_key_rows(keys.layout, count);
      for (size_t i = 0; i < seen.size(); ++i) {
        if (seen[i] >= 0) hashes[i / count] = mix(hashes[i / count], cache.at(seen[i]));
      }
    }
    if (sizes.contains(symbols::kStates)) states_.resize(sizes.at(symbols::kStates));
    const std::vector<uint32_t> before = states_;  // Segments run side by side.
    for (const AttentionSegment& segment : batch.keys.at(0).layout) {
      const RowRange rows = segment.queries;
      EXPECT_EQ(batch.positions[rows.end() - 1], segment.num_keys() - 1);
      if (batch.states_to.empty()) continue;
      uint32_t state =
          batch.states_from[rows.begin] < 0 ? 0 : before.at(batch.states_from[rows.begin]);
      for (int32_t row = rows.begin; row < rows.end(); ++row)
        hashes[row] += state = mix(state, batch.tokens[row]);
      states_.at(batch.states_to[rows.begin]) = state;
    }
    return hashes;
  }

  SamplerOptions options_;
  std::map<int64_t, Tokens> caches_, prompts_;
  std::vector<uint32_t> states_;
};

TEST(Batcher, ASampleIsTheSameAloneAndUnderAnyLimitsTrafficOrFailures) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](uint32_t most) { return static_cast<int64_t>(1 + random() % most); };
    const SlotBytes& layers = *std::array{&kFull, &kWindows, &kHybrid}[seed % 3];
    StandIn busy(layers, {up_to(60), up_to(8)}, static_cast<double>(up_to(1500)));
    std::vector<Tokens> earlier = {{}};
    decltype(busy.completions) expected;
    std::vector<int64_t> aborted;
    for (int64_t id = 0; id < 12; ++id) {
      // It goes on from an earlier prompt or completion, or from a part of one.
      Request request{earlier[random() % earlier.size()], {up_to(4), up_to(40)}, id};
      request.settings.stop_tokens = {0};
      if (up_to(2) == 1) request.prompt.resize(random() % (request.prompt.size() + 1));
      for (int64_t more = up_to(30) - !request.prompt.empty(); more > 0; --more)
        request.prompt.push_back(static_cast<int32_t>(up_to(22)));
      request.prompt.resize(std::min<size_t>(request.prompt.size(), kPositions - 1));
      StandIn alone(layers, {}, 1 << 20);
      alone.submit(id, request);
      alone.finish();
      Tokens& whole = earlier.emplace_back(request.prompt);
      std::ranges::copy(alone.completions.at({id, 0}), std::back_inserter(whole));
      expected.merge(alone.completions);

      busy.submit(id, request);
      for (int64_t passes = up_to(30) - 1; passes > 0; --passes) busy.step(up_to(40) == 1);
      if (up_to(5) == 1) busy.batcher.abort(aborted.emplace_back(up_to(id + 1) - 1));
    }
    busy.finish();
    for (auto* all : {&expected, &busy.completions})
      std::erase_if(*all,
                    [&](auto& entry) { return std::ranges::count(aborted, entry.first.first); });
    EXPECT_EQ(busy.completions, expected);
  }
}

TEST(Batcher, APromptIsComputedOnceAndALaterTurnOnlyFromWhereTheLastEnded) {
  for (const SlotBytes* layers : {&kFull, &kWindows, &kHybrid}) {
    StandIn model(*layers, {}, 1 << 20);
    Request request{Tokens(40, 7), {.n = 3, .max_tokens = 20}};
    model.submit(0, request);
    model.finish();
    EXPECT_EQ(std::exchange(model.tokens_computed, 0), 39 + 3 * 20);
    std::ranges::copy(model.completions.at({0, 1}), std::back_inserter(request.prompt));
    request.prompt.insert(request.prompt.end(), 5, 9);
    request.settings = {.max_tokens = 4};
    model.submit(1, request);
    model.finish();
    EXPECT_EQ(model.tokens_computed, 5 + 4);
  }
}

TEST(Batcher, TheCacheStopsGrowingAndARequestThatIsAbortedFreesItsPages) {
  StandIn model(kFull, {}, 1 << 20);
  Sizes first;
  for (int32_t id = 0; id < 500; ++id) {
    model.submit(id, {Tokens(50, id), {.max_tokens = 30}});
    for (int pass = 0; pass < 20; ++pass) model.step();
    model.batcher.abort(id);
    if (id == 0) first = model.batcher.cache_sizes();
  }
  EXPECT_EQ(model.batcher.cache_sizes(), first);
  EXPECT_EQ(model.tokens_computed, 500 * (49 + 20));
}

}  // namespace
}  // namespace treadle
