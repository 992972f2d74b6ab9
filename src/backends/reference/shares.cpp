// The local steps around collectives. They only move data, and have no tuned form.

#include "ops/shares.h"

#include <numeric>

#include "backends/backend.h"
#include "backends/vocabulary_shares.h"
#include "ops/dispatch.h"
#include "ops/head.h"

namespace treadle {
namespace {

void resize(const KernelCall& c) {
  const auto dim = static_cast<int64_t>(c.op<ops::Resize>().dim);
  const int64_t size = c.out[0].shape[dim], held = c.in[0].size(dim);
  if (size <= held) return c.set(0, c.in[0].narrow(dim, 0, size));
  c.output(0).narrow(dim, 0, held).copy_(c.in[0]);
  c.output(0).narrow(dim, held, size - held).zero_();
}

void join_columns(const KernelCall& c) {
  const auto& op = c.op<ops::JoinColumns>();
  const Tensor& y = c.output(0);
  for (int64_t share = 0; share < op.shares; ++share) {
    const Interval columns = even_share(op.width, op.shares, share);
    y.narrow(1, columns.begin, columns.size())
        .copy_(c.in[0].narrow(0, share * y.size(0), y.size(0)).narrow(1, 0, columns.size()));
  }
}

void take_rows(const KernelCall& c) { c.set(0, c.in[0].index_select(0, c.in[1])); }
void place_rows(const KernelCall& c) {
  c.output(0).zero_().index_copy_(0, c.in[1].to(at::kLong), c.in[0]);
}

void own_ids(const KernelCall& c) {
  const Interval& share = c.op<ops::OwnIds>().share;
  c.set(0, at::where((c.in[0] >= share.begin) & (c.in[0] < share.end), c.in[0] - share.begin, -1));
}

void on_first_rank(const KernelCall& c) {
  c.set(0, c.op<ops::OnFirstRank>().is_first ? c.in[0] : c.output(0).zero_());
}

// For the kernels that loop over the elements of their first four inputs.
void run_on_host(const KernelCall& c, Kernel kernel) {
  std::vector<Tensor> in;
  for (const Tensor& x : c.in.first(std::min<size_t>(c.in.size(), 4))) in.push_back(to_host(x));
  kernel({c.base_op, c.backend, *Arena::shared(), c.layout, in, c.out, c.cache});
  for (OutputSlot& slot : c.out) slot.tensor = to_device(slot.tensor, c.device());
}

template <typename T>
void join_vocabulary_as(const KernelCall& c) {
  const auto& op = c.op<ops::JoinVocabulary>();
  const T *within = c.in[0].data_ptr<T>(), *shares = c.in[1].data_ptr<T>();
  const std::span<int32_t> rows = elements<int32_t>(c.in[2]), ids = elements<int32_t>(c.in[3]);
  const std::span<T> logprobs = elements<T>(c.output(0)), lse = elements<T>(c.output(1));
  const int64_t count = std::ssize(lse);
  for (int64_t row = 0; row < count; ++row)
    lse[row] = join_log_sum_exps(shares + row, op.shares, count);
  for (size_t t = 0; t < ids.size(); ++t) {
    const T share_lse = shares[share_holding(ids[t], op.vocab, op.shares) * count + rows[t]];
    logprobs[t] = joined_logprob(within[t], share_lse, lse[rows[t]]);
  }
}

void join_vocabulary(const KernelCall& c) {
  if (!c.device().is_cpu()) return run_on_host(c, join_vocabulary);
  (c.out[0].dtype == at::kDouble ? join_vocabulary_as<double> : join_vocabulary_as<float>)(c);
}

void count_rows(const KernelCall& c) { c.set(0, c.in[0].diff()); }

void plan_route(const KernelCall& c) {
  if (!c.device().is_cpu()) return run_on_host(c, plan_route);
  const int64_t ranks = c.op<ops::PlanRoute>().ranks, experts = c.in[0].numel() / ranks;
  c.set(0, c.in[0].view({ranks, experts}).sum(1));
  c.set(1, c.in[1].view({ranks, experts}).sum(1));

  const std::span<int32_t> arriving = elements<int32_t>(c.in[1]);
  std::vector<int32_t> starts(arriving.size());
  std::exclusive_scan(arriving.begin(), arriving.end(), starts.begin(), 0);
  const std::span<int32_t> order = elements<int32_t>(c.output(2)),
                           inverse = elements<int32_t>(c.output(3));
  const std::span<int32_t> offsets = elements<int32_t>(c.output(4));
  int32_t next = offsets[0] = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (int64_t run = expert; run < ranks * experts; run += experts) {
      for (int32_t row = starts[run]; row < starts[run] + arriving[run]; ++row) {
        order[next] = row;
        inverse[row] = next++;
      }
    }
    offsets[expert + 1] = next;
  }
}

void replay_experts(const KernelCall& c) { c.set(0, at::where(c.in[1] < 0, c.in[0], c.in[1])); }

}  // namespace

void add_reference_share_kernels(KernelTable& table) {
  table.insert({{"resize", resize},
                {"join_columns", join_columns},
                {"take_rows", take_rows},
                {"place_rows", place_rows},
                {"own_ids", own_ids},
                {"on_first_rank", on_first_rank},
                {"join_vocabulary", join_vocabulary},
                {"count_rows", count_rows},
                {"plan_route", plan_route},
                {"replay_experts", replay_experts}});
}

}  // namespace treadle
