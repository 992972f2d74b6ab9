// The head and sampling on the tuned CPU kernels. Both reach a log-probability by the same steps.

#include "ops/head.h"

#include "backends/cpu/pointers.h"
#include "backends/cpu/rows.h"
#include "backends/divergence.h"
#include "backends/head_chunks.h"
#include "backends/vocabulary_shares.h"

namespace treadle {
namespace tuned {
namespace {

float inverse_of(double temperature) { return static_cast<float>(1 / temperature); }

float logprob(float logit, float inverse_temperature, float lse) {
  return logit * inverse_temperature - lse;
}

// Where the inputs of the head, and of its gradient, have h and any table of logits.
struct HeadInputs {
  size_t h, table;
};
constexpr HeadInputs kForward{0, 4}, kBackward{1, 7};

void fill_logits(const KernelCall& c, HeadInputs at, const HeadChunk& chunk, float* logits) {
  if (c.in.size() > at.table) {
    return copy_rows(c.in[at.table], chunk.rows_of(c.in[at.table + 1]), logits);
  }
  c.backend.cpu().linear(floats(chunk.rows_of(c.in[at.h])), chunk.rows, matrix(c.in[at.h + 1]),
                         nullptr, logits);
  if (const auto cap = static_cast<float>(c.op<ops::HeadBase>().soft_cap); cap != 0) {
    c.backend.cpu().soft_cap(logits, chunk.rows * c.in[at.h + 1].size(0), cap, logits);
  }
}

void logprob_head(const KernelCall& c) {
  const auto& op = c.op<ops::LogProbHead>();
  const cpu::Kernels& cpu = c.backend.cpu();
  const Tensor& h = c.in[0];
  const cpu::Matrix w = matrix(c.in[1]);
  const int32_t *rows = ints(c.in[2]), *ids = ints(c.in[3]);
  const float inverse = inverse_of(op.temperature);
  float *logprobs = floats(c.output(0)), *lse = floats(c.output(1));
  if (c.out[2].wanted) c.output(2);
  if (c.out[3].wanted) c.output(3);

  std::vector<float> entropy(op.chunk_rows);
  for (const HeadChunk& chunk : head_chunks(h.size(0), op.chunk_rows, c.in[2])) {
    const Tensor buffer = c.out[2].wanted && chunk.is_in(c.output(2))
                              ? chunk.rows_of(c.output(2))
                              : c.arena.allocate({chunk.rows, w.rows}, at::kFloat);
    float* logits = floats(buffer);
    fill_logits(c, kForward, chunk, logits);
    note_best(c, chunk.first_row, buffer);
    cpu.softmax_stats(logits, chunk.rows, w.rows, inverse, lse + chunk.first_row, entropy.data());
    for (int64_t t = chunk.first_target; t < chunk.first_target + chunk.targets; ++t) {
      const float* row = logits + (rows[t] - chunk.first_row) * w.rows;
      logprobs[t] = ids[t] < 0 ? 0 : logprob(row[ids[t]], inverse, lse[rows[t]]);
    }
  }
}

void logprob_head_grad(const KernelCall& c) {
  const auto& op = c.op<ops::LogProbHeadGrad>();
  const cpu::Kernels& cpu = c.backend.cpu();
  const Tensor &h = c.in[1], &kept = c.in[6];
  const cpu::Matrix w = matrix(c.in[2]);
  const float *dlogprobs = floats(c.in[0]), *lse = floats(c.in[5]);
  const int32_t *rows = ints(c.in[3]), *ids = ints(c.in[4]);
  const float inverse = inverse_of(op.temperature);
  float* dh = c.out[0].wanted ? floats(c.output(0)) : nullptr;
  float* dw = c.out[1].wanted ? floats(c.accumulator(1)) : nullptr;

  for (const HeadChunk& chunk : head_chunks(h.size(0), op.chunk_rows, c.in[3])) {
    const Tensor buffer = c.arena.allocate({chunk.rows, w.rows}, at::kFloat);
    float* dlogits = floats(buffer);
    const float* x = floats(chunk.rows_of(h));
    // A cap's slope needs the logits after their gradient has been written.
    const Tensor own = chunk.is_in(kept)  ? chunk.rows_of(kept)
                       : op.soft_cap == 0 ? buffer
                                          : c.arena.allocate({chunk.rows, w.rows}, at::kFloat);
    float* logits = floats(own);
    if (!chunk.is_in(kept)) fill_logits(c, kBackward, chunk, logits);

    const int64_t end = chunk.first_target + chunk.targets;
    std::vector<float> scales(chunk.rows);
    for (int64_t t = chunk.first_target; t < end; ++t) {
      scales[rows[t] - chunk.first_row] -= dlogprobs[t] * inverse;
    }
    cpu.scaled_softmax(logits, chunk.rows, w.rows, inverse, lse + chunk.first_row, scales.data(),
                       dlogits);
    for (int64_t t = chunk.first_target; t < end; ++t) {
      if (ids[t] < 0) continue;
      dlogits[(rows[t] - chunk.first_row) * w.rows + ids[t]] += dlogprobs[t] * inverse;
    }
    if (op.soft_cap != 0)
      cpu.soft_cap_grad(logits, own.numel(), static_cast<float>(op.soft_cap), dlogits);
    if (dh)
      cpu.linear_input_grad(dlogits, chunk.rows, w, nullptr, dh + chunk.first_row * w.columns);
    if (dw) cpu.linear_weight_grad(dlogits, x, chunk.rows, w.rows, w.columns, dw);
  }
}

// As a trainer computes it whose ranks each have a share of the row.
float logprob_by_shares(const KernelCall& c, const float* logits, int32_t id, float inverse) {
  const auto& op = c.op<ops::Sample>();
  const int64_t vocab = c.in[0].size(1);
  std::vector<float> lse(op.shares);
  for (int64_t share = 0; share < op.shares; ++share) {
    const Interval own = even_share(vocab, op.shares, share);
    float entropy = 0;
    c.backend.cpu().softmax_stats(logits + own.begin, 1, own.size(), inverse, &lse[share],
                                  &entropy);
  }
  const float share_lse = lse[share_holding(id, vocab, op.shares)];
  return joined_logprob(logprob(logits[id], inverse, share_lse), share_lse,
                        join_log_sum_exps(lse.data(), op.shares, 1));
}

void sample(const KernelCall& c) {
  const float* logits = floats(c.in[0]);
  const int64_t num_rows = c.in[0].size(0), vocab = c.in[0].size(1), draws = c.in[1].size(0);
  const int32_t* rows = ints(c.in[1]);
  int32_t* tokens = ints(c.output(0));
  float *logprobs = floats(c.output(1)), *entropy = floats(c.output(2));
  std::vector<cpu::SamplingRule> rules;
  for (int64_t row = 0; row < num_rows; ++row) {
    const double* own = c.in[3].data_ptr<double>() + row * ops::Sample::kRuleWidth;
    rules.push_back({inverse_of(own[0]), static_cast<int64_t>(own[1]), static_cast<float>(own[2]),
                     static_cast<float>(own[3])});
  }

  // Neighbours with one rule go to the raw kernels together.
  std::vector<float> lse(num_rows), row_entropy(num_rows);
  for (int64_t first = 0, end = 0; first < num_rows; first = end) {
    while (end < num_rows && rules[end] == rules[first]) ++end;
    c.backend.cpu().softmax_stats(logits + first * vocab, end - first, vocab,
                                  rules[first].inverse_temperature, &lse[first],
                                  &row_entropy[first]);
  }
  for (int64_t first = 0, end = 0; first < draws; first = end) {
    while (end < draws && rules[rows[end]] == rules[rows[first]]) ++end;
    c.backend.cpu().sample(logits, vocab, lse.data(), rules[rows[first]], rows + first,
                           c.in[2].data_ptr<double>() + first, end - first, tokens + first);
  }
  for (int64_t i = 0; i < draws; ++i) {
    const int64_t row = rows[i];
    const float *own = logits + row * vocab, inverse = rules[row].inverse_temperature;
    logprobs[i] = c.op<ops::Sample>().shares == 1 ? logprob(own[tokens[i]], inverse, lse[row])
                                                  : logprob_by_shares(c, own, tokens[i], inverse);
    entropy[i] = row_entropy[row];
  }
}

constexpr HeadProducts kProducts{
    [](const KernelCall& c, const Tensor& h, const Tensor& w, const Tensor& out) {
      c.backend.cpu().linear(floats(h), h.size(0), matrix(w), nullptr, floats(out));
    },
    [](const KernelCall& c, const Tensor& dlogits, const Tensor& w, const Tensor& out) {
      c.backend.cpu().linear_input_grad(floats(dlogits), out.size(0), matrix(w), nullptr,
                                        floats(out));
    },
    [](const KernelCall& c, const Tensor& dlogits, const Tensor& h, const Tensor& sum) {
      c.backend.cpu().linear_weight_grad(floats(dlogits), floats(h), h.size(0), sum.size(0),
                                         sum.size(1), floats(sum));
    }};

}  // namespace
}  // namespace tuned

void add_tuned_head_kernels(KernelTable& table) {
  table["logprob_head"] = invariant(tuned::logprob_head);
  table["logprob_head_grad"] = tuned::logprob_head_grad;
  table["sample"] = invariant(tuned::sample);
  add_divergence_kernels<tuned::kProducts>(table);
}

}  // namespace treadle
