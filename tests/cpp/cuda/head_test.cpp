// The head and sampling against fp64, with a full sort where the kernels select.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/fixture.h"

namespace treadle::cuda {
namespace {

constexpr float kInverse = 1.25F;

Doubles log_softmax(Doubles logits) {
  for (double& logit : logits) logit *= kInverse;
  const double lse = log_sum_exp(logits);
  for (double& logit : logits) logit -= lse;
  return logits;
}

TEST_P(CudaKernels, HeadServesTheTargetsOfItsChunkAlone) {
  for (const int vocab : {1, between(2, 900), 8 * between(1, 100), 20000}) {
    // The chunk is rows 2 to 5. One has more targets than a warp has lanes, and one has none.
    Ints rows = {0, 1, 2, 2, 4, 5, 6};
    rows.insert(rows.begin() + 4, 40, 4);
    const int targets = static_cast<int>(rows.size());
    Ints own_ids = ids(targets, -1, vocab - 1);
    own_ids[2] = own_ids[3] = vocab - 1;
    own_ids[5] = -1;
    Array logits = normal(int64_t{4} * vocab, 3), dlogprobs = normal(targets, 1, wide());
    if (vocab > 1) logits.set(0, -kInf);
    const Doubles input = logits.values(), slopes = dlogprobs.values();
    const HeadChunk chunk{logits, 2, 4, vocab, kInverse, rows.data(), own_ids.data(), targets};
    Array logprobs = unwritten(targets, wide()), lse = unwritten(7, wide());
    kernels().logprobs(queue_, chunk, logprobs.floats(), lse.floats());
    kernels().logits_grad(queue_, chunk, dlogprobs.floats(), lse.floats(), logits);

    Doubles expected(targets, kNan), expected_lse(7, kNan), expected_grad;
    for (int64_t row = 2; row < 6; ++row) {
      const Doubles own = slice(input, (row - 2) * vocab, vocab), logp = log_softmax(own);
      expected_lse[row] = own.back() * kInverse - logp.back();
      Doubles grad(vocab);
      double total = 0;
      for (int t = 0; t < targets; ++t) {
        if (rows[t] != row) continue;
        expected[t] = own_ids[t] < 0 ? 0 : logp[own_ids[t]];
        if (own_ids[t] >= 0) grad[own_ids[t]] += slopes[t];
        total += slopes[t];
      }
      for (int id = 0; id < vocab; ++id) {
        expected_grad.push_back((grad[id] - total * std::exp(logp[id])) * kInverse);
      }
    }
    EXPECT_TRUE(near(logprobs, expected, 5e-6)) << vocab;
    EXPECT_TRUE(near(lse, expected_lse, 5e-6)) << vocab;
    EXPECT_TRUE(near(logits, expected_grad, 3e-5)) << vocab;
  }
}

TEST_P(CudaKernels, JoinedSharesGiveTheWholeVocabularysLogprobs) {
  const int shares = between(1, 5), vocab = between(5, 40), rows = between(1, 300);
  const int targets = between(1, 600);
  const Doubles logits = normal(int64_t{rows} * vocab, 3).values();
  const Ints target_rows = ids(targets, 0, rows - 1), target_ids = ids(targets, 0, vocab - 1);
  Array within = unwritten(targets, wide()), share_lse = unwritten(int64_t{shares} * rows, wide());
  Doubles expected(targets), expected_lse(rows);
  for (int64_t row = 0; row < rows; ++row) {
    expected_lse[row] = log_sum_exp(slice(logits, row * vocab, vocab));
    for (int64_t share = 0; share < shares; ++share) {
      const int64_t begin = vocab * share / shares, end = vocab * (share + 1) / shares;
      const double own = log_sum_exp(slice(logits, row * vocab + begin, end - begin));
      share_lse.set(share * rows + row, own);
      for (int t = 0; t < targets; ++t) {
        if (target_rows[t] != row || target_ids[t] < begin || target_ids[t] >= end) continue;
        within.set(t, logits[row * vocab + target_ids[t]] - own);
        expected[t] = logits[row * vocab + target_ids[t]] - expected_lse[row];
      }
    }
  }
  Array logprobs = unwritten(targets, wide()), lse = unwritten(rows, wide());
  kernels().join_vocabulary(
      queue_, {shares, vocab, rows, targets, within.floats(), share_lse.floats(),
               target_rows.data(), target_ids.data(), logprobs.floats(), lse.floats()});
  EXPECT_TRUE(near(logprobs, expected, 5e-6));
  EXPECT_TRUE(near(lse, expected_lse, 5e-6));
}

// Each token's share of what the cuts leave. `top_p` is moved to the middle of the token in which
// it falls, so that rounding decides nothing.
Doubles kept_shares(const Doubles& logp, int top_k, double& top_p) {
  Ints order(logp.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t id) { return logp[id]; });
  if (top_k > 0 && top_k < std::ssize(order)) order.resize(top_k);
  double total = 0, kept = 0, last = 0;
  for (const int32_t id : order) total += std::exp(logp[id]);
  Doubles shares(logp.size());
  for (const int32_t id : order) {
    if (top_p < 1 && kept >= top_p * total) break;
    kept += last = shares[id] = std::exp(logp[id]);
  }
  if (top_p < 1) top_p = (kept - last / 2) / total;
  for (double& share : shares) share /= kept;
  return shares;
}

TEST_P(CudaKernels, SampleDrawsFromWhatTheCutsLeave) {
  struct Case {
    int vocab, top_k;
    double top_p;
    bool has_ties;
  };
  const int small = between(30, 700), wide_vocab = 8 * between(10, 90);
  const int large = GetParam().is_aligned && GetParam().is_bf16 ? 154880 : 5001;
  for (Case c :
       {Case{1, 0, 0.5, false}, Case{small, 0, 1, false}, Case{wide_vocab, 1, 1, true},
        Case{small, 12, 1, true}, Case{wide_vocab, 0, 0.8, true}, Case{wide_vocab, 40, 0.7, false},
        Case{small, 9999, 1e-9, true}, Case{large, 3000, 0.9, false}}) {
    Doubles values = normal(int64_t{2} * c.vocab, 2).values();
    for (double& value : values) value = c.has_ties ? std::round(value / 2) : value;
    if (c.vocab > 1) values[c.vocab] = -kInf;
    const Array logits(values, GetParam());
    const Doubles logp = log_softmax(slice(values, c.vocab, c.vocab));
    const Doubles shares = kept_shares(logp, c.top_k, c.top_p);

    // Both ends, and the middles of some tokens' intervals.
    Ints kept;
    Doubles middles, uniforms = {0, 1 - 0x1p-53};
    double running = 0, entropy = 0;
    for (int id = 0; id < c.vocab; ++id) {
      if (logp[id] > -kInf) entropy -= std::exp(logp[id]) * logp[id];
      if (shares[id] == 0) continue;
      kept.push_back(id);
      middles.push_back((running += shares[id]) - shares[id] / 2);
    }
    Ints expected = {kept.front(), kept.back()};
    for (const int32_t i : ids(c.vocab == large ? 1 : 6, 0, static_cast<int>(kept.size()) - 1)) {
      uniforms.push_back(middles[i]);
      expected.push_back(kept[i]);
    }

    const int64_t draws = std::ssize(uniforms);
    const Ints rows(draws, 1);
    const Doubles rules = {1, 1, 1, 1, 1 / double{kInverse}, 1.0 * c.top_k, c.top_p, 0};
    Ints tokens(draws, -1);
    Array logprobs = unwritten(draws, wide()), entropies = unwritten(draws, wide());
    ASSERT_TRUE(kernels().sample(queue_, {logits, c.vocab, rules.data(), draws, rows.data(),
                                          uniforms.data(), tokens.data(), logprobs, entropies}));
    EXPECT_EQ(tokens, expected) << c.vocab << " " << c.top_k << " " << c.top_p;
    Doubles expected_logprobs;
    for (const int32_t token : expected) expected_logprobs.push_back(logp[token]);
    EXPECT_TRUE(near(logprobs, expected_logprobs, 5e-6));
    EXPECT_TRUE(near(entropies, Doubles(draws, entropy), 1e-5));

    Array trained = unwritten(draws, wide()), lse = unwritten(2, wide());
    kernels().logprobs(queue_, {logits, 0, 2, c.vocab, kInverse, rows.data(), tokens.data(), draws},
                       trained.floats(), lse.floats());
    EXPECT_EQ(trained.values(), logprobs.values());
  }
}

TEST_P(CudaKernels, SampleStaysInRangeWhenLogitsAreNotFinite) {
  for (const double damage : {kNan, kInf, -kInf}) {
    for (const int top_k : {0, 1, 5}) {
      Array logits(Doubles(40, damage), GetParam());
      if (damage != -kInf && top_k != 5) logits.set(3, 1);
      const int32_t row = 0;
      const double uniform = 0.99;
      const Doubles rule = {1, 1.0 * top_k, 0.9, 0.1};
      int32_t token = -1;
      Array logprob(Doubles(1), wide()), entropy(Doubles(1), wide());
      ASSERT_TRUE(kernels().sample(
          queue_, {logits, 40, rule.data(), 1, &row, &uniform, &token, logprob, entropy}));
      EXPECT_TRUE(token >= 0 && token < 40) << token;
      EXPECT_FALSE(std::isfinite(logprob.values()[0]));
    }
  }
}

}  // namespace
}  // namespace treadle::cuda
