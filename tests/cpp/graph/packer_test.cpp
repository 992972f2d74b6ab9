#include "batch/packer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace treadle {
namespace {

// The tokens that `row` attends to, in order.
Tokens context_of(const Forest& forest, int32_t row) {
  Tokens context;
  for (const AttentionSegment& segment : forest.attention_layout()) {
    if (row < segment.queries.begin || row >= segment.queries.end()) continue;
    for (RowRange range : segment.keys) {
      for (int32_t key = range.begin; key < range.end(); ++key) {
        context.push_back(forest.tokens[key]);
      }
    }
    context.resize(context.size() - (segment.queries.end() - 1 - row));
  }
  return context;
}

// Each goes on from some prefix of an earlier one, so that they make trees of any depth.
Sequences random_sequences(std::mt19937& random, size_t count) {
  Sequences sequences(count);
  for (size_t i = 0; i < count; ++i) {
    Tokens& ids = sequences[i].ids;
    if (i > 0) ids = sequences[random() % i].ids;
    if (random() % 2 == 0) ids.resize(random() % (ids.size() + 1));
    for (size_t more = random() % 6; more > 0; --more)
      ids.push_back(static_cast<int32_t>(random() % 4));
    for (int32_t id : ids) sequences[i].labels.push_back(random() % 3 == 0 ? kMasked : id + 1);
  }
  return sequences;
}

// The places of a sequence's targets.
std::vector<size_t> places_of(const Sequence& sequence) {
  std::vector<size_t> places;
  for (size_t place = 1; place < sequence.labels.size(); ++place) {
    if (sequence.labels[place] != kMasked) places.push_back(place);
  }
  return places;
}

size_t computed_tokens(const std::vector<MicroBatch>& batches) {
  size_t tokens = 0;
  for (const MicroBatch& batch : batches) tokens += batch.forest.tokens.size();
  return tokens;
}

Sequences answers_to(const Tokens& prompt, const std::vector<Tokens>& answers) {
  Group group{prompt};
  for (const Tokens& ids : answers) group.completions.push_back({ids});
  return sequences_of({&group, 1}, true);
}

TEST(Packer, EveryTargetAppearsOnceAfterItsOwnContext) {
  for (uint32_t seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Sequences sequences = random_sequences(random, random() % 14);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const PackOptions options{up_to(40), seed % 2 ? Coverage::whole : Coverage::targets, up_to(2)};
    PackLayout layout{.replicas = up_to(3), .pipeline_ranks = up_to(2)};
    std::multiset<std::pair<int32_t, int32_t>> expected, found;
    for (int32_t s = 0; s < std::ssize(sequences); ++s) {
      for (int32_t index = 0; index < sequences[s].targets(); ++index) expected.emplace(s, index);
    }

    std::set<int32_t> placed;
    for (; layout.replica < layout.replicas; ++layout.replica) {
      for (const MicroBatch& batch : pack(sequences, options, layout)) {
        std::set<int32_t> units;
        EXPECT_TRUE(std::ranges::is_sorted(batch.targets.rows));
        for (size_t i = 0; i < batch.targets.size(); ++i) {
          const auto [s, index] = batch.origins[i];
          const size_t place = places_of(sequences[s]).at(index);
          Tokens context = sequences[s].ids;
          context.resize(place);
          const int32_t row = batch.targets.rows[batch.targets.row_of[i]];
          ASSERT_EQ(context_of(batch.forest, row), context);
          ASSERT_EQ(batch.forest.positions[row], place - 1);
          ASSERT_EQ(batch.targets.ids[i], sequences[s].labels[place]);
          if (seed % 2) {
            ASSERT_EQ(batch.next_tokens[row], sequences[s].ids[place]);
          }
          found.emplace(s, index);
          units.insert(s / options.together);
        }
        EXPECT_TRUE(std::ssize(batch.forest.tokens) <= options.token_budget || units.size() <= 1);
        for (int32_t unit : units) EXPECT_TRUE(placed.insert(unit).second);
      }
    }
    EXPECT_EQ(found, expected);
  }
}

TEST(Packer, EachDistinctPrefixIsComputedOnceWhenTheTreesFit) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const Sequences sequences = random_sequences(random, 1 + random() % 20);
    std::set<Tokens> prefixes;
    for (const Sequence& sequence : sequences) {
      if (sequence.targets() == 0) continue;
      Tokens ids = sequence.ids;
      for (ids.resize(places_of(sequence).back()); !ids.empty(); ids.pop_back())
        prefixes.insert(ids);
    }
    const std::vector<MicroBatch> batches = pack(sequences, {std::ssize(prefixes)});
    EXPECT_LE(batches.size(), 1) << "seed " << seed;
    EXPECT_EQ(computed_tokens(batches), prefixes.size()) << "seed " << seed;
  }
}

TEST(Packer, ATreeAboveTheBudgetIsCutWhereItRepeatsLeast) {
  // Two prompts with two answers each, behind one system token. Three answers would fit together.
  Sequences rows = answers_to({9, 1, 1, 1, 1}, {{2, 0}, {3, 0}});
  std::ranges::move(answers_to({9, 4, 4, 4, 4}, {{2, 0}, {3, 0}}), std::back_inserter(rows));
  EXPECT_EQ(computed_tokens(pack(rows, {13})), 13);
  EXPECT_EQ(computed_tokens(pack(rows, {12})), 14);
}

TEST(Packer, RowsBehindOneSystemPromptAreSharedOutEvenly) {
  std::vector<Tokens> answers;
  answers.reserve(12);
  for (int32_t id = 0; id < 12; ++id) answers.emplace_back(11, id);
  const Sequences rows = answers_to(Tokens(20, 99), answers);
  for (int replica = 0; replica < 2; ++replica)
    EXPECT_EQ(computed_tokens(pack(rows, {130}, {2, replica})), 20 + 6 * 10);
}

TEST(Packer, WholeCoverageGivesEveryRowOneNextToken) {
  const MicroBatch batch = pack(answers_to({1, 2, 3}, {{4}, {6, 7}}), {100, Coverage::whole}).at(0);
  EXPECT_EQ(batch.forest.tokens, (Tokens{1, 2, 3, 4, 3, 6, 7}));
  EXPECT_EQ(batch.next_tokens, (Tokens{2, 3, 4, 0, 6, 7, 0}));
  EXPECT_EQ(batch.multiplicity, (std::vector<float>{2, 2, 1, 1, 1, 1, 1}));
  EXPECT_EQ(batch.second_targets.rows, (Tokens{1, 4}));
  EXPECT_EQ(batch.second_targets.ids, (Tokens{4, 6, 7}));
  EXPECT_EQ(batch.member_rows, (Tokens{0, 1, 2, 3, 0, 1, 4, 5, 6}));
}

TEST(Packer, AGroupSharesItsPromptAndThePromptsLastRow) {
  const Sequences rows = answers_to({1, 2, 3}, {{4, 5}, {6, 7, 8}});
  const std::vector<MicroBatch> batches = pack(rows, {100});
  ASSERT_EQ(batches.size(), 1);
  EXPECT_EQ(batches[0].forest.tokens, (Tokens{1, 2, 3, 4, 6, 7}));
  EXPECT_EQ(batches[0].targets.rows, (Tokens{2, 3, 4, 5}));
  EXPECT_EQ(batches[0].targets.row_of, (Tokens{0, 0, 1, 2, 3}));
  EXPECT_EQ(pack(rows, {5}).size(), 2);
  EXPECT_EQ(pack(rows, {.token_budget = 5, .together = 2}).size(), 1);
}

}  // namespace
}  // namespace treadle
