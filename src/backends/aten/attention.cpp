// Attention over a forest, as at most two flash calls.
//
// In the first, each segment attends causally to its own keys. In the second, each run of siblings
// attends as one sequence to the keys that all of them begin with, so a prompt is read once for its
// whole group. The two are merged by their log-sum-exps. With a window there is only the first
// call, in which a segment takes along the keys of its ancestors that it sees.

#include "ops/attention.h"

#include <ATen/ops/logaddexp.h>

#include "backends/aten/cudnn.h"
#include "backends/aten/products.h"
#include "backends/backend.h"

namespace treadle {
namespace aten {
namespace {

// Some rows of a tensor, in some order.
class Rows {
 public:
  Rows() = default;
  Rows(const std::vector<int32_t>& rows, Device device) : count_(std::ssize(rows)) {
    for (int32_t i = 0; i < count_; ++i) {
      if (rows[i] == i) continue;
      index_ = to_device(to_tensor(rows).to(at::kLong), device);
      break;
    }
  }

  bool are_all_of(const Tensor& x) const { return !index_.defined() && count_ == x.size(0); }
  Tensor of(const Tensor& x) const {
    return index_.defined() ? x.index_select(0, index_) : x.narrow(0, 0, count_);
  }
  // No row comes twice.
  void write(const Tensor& x, const Tensor& values) const {
    index_.defined() ? x.index_copy_(0, index_, values.type_as(x)) : of(x).copy_(values);
  }
  void add(const Tensor& x, const Tensor& values) const {
    index_.defined() ? x.index_add_(0, index_, values.type_as(x)) : of(x).add_(values);
  }

 private:
  int64_t count_ = 0;
  Tensor index_;  // Undefined if they are the first rows, in order.
};

struct Call {
  Flash flash;
  Rows queries, keys;
};

class CallMaker {
 public:
  void add_sequence(RowRange queries, std::span<const RowRange> keys) {
    append_rows(queries_, queries);
    for (RowRange range : keys) append_rows(keys_, range);
    max_queries_ = std::max<int64_t>(max_queries_, queries.length);
    max_keys_ = std::max(max_keys_, std::ssize(keys_) - key_starts_.back());
    query_starts_.push_back(static_cast<int32_t>(queries_.size()));
    key_starts_.push_back(static_cast<int32_t>(keys_.size()));
  }

  std::optional<Call> finish(bool causal, int64_t window, Device device) const {
    if (queries_.empty()) return std::nullopt;
    return Call{
        {to_device(to_tensor(query_starts_), device), to_device(to_tensor(key_starts_), device),
         max_queries_, max_keys_, causal, window, query_starts_ == key_starts_},
        {queries_, device},
        {keys_, device}};
  }

 private:
  std::vector<int32_t> queries_, keys_, query_starts_ = {0}, key_starts_ = {0};
  // At 1, flash attention would regroup the heads, and its log-sum-exps with them.
  int64_t max_queries_ = 2;
  int64_t max_keys_ = 0;
};

// How many ranges the two begin with alike, that lie wholly before the queries of both.
size_t shared_ranges(const AttentionSegment& a, const AttentionSegment& b) {
  int32_t room = std::min(a.num_keys() - a.queries.length, b.num_keys() - b.queries.length);
  size_t count = 0;
  while (a.keys[count] == b.keys[count] && (room -= a.keys[count].length) >= 0) ++count;
  return count;
}

struct Plan {
  std::optional<Call> own, shared;

  Plan(const AttentionLayout& layout, int64_t window, Device device) {
    std::vector<const AttentionSegment*> segments;
    for (const AttentionSegment& segment : layout) {
      if (segment.queries.length > 0) segments.push_back(&segment);
    }
    std::ranges::sort(segments, {}, [](const AttentionSegment* s) { return s->queries.begin; });

    CallMaker own_maker, shared_maker;
    for (size_t first = 0, end = 0; first < segments.size(); first = end) {
      const AttentionSegment& eldest = *segments[first];
      size_t ranges = 0;
      for (end = first + 1; end < segments.size(); ++end) {
        const size_t common = window == 0 ? shared_ranges(eldest, *segments[end]) : 0;
        if (common == 0) break;
        ranges = ranges == 0 ? common : std::min(ranges, common);
      }
      for (size_t i = first; i < end; ++i)
        own_maker.add_sequence(segments[i]->queries, std::span(segments[i]->keys).subspan(ranges));
      const int32_t begin = eldest.queries.begin;
      if (ranges > 0) {
        shared_maker.add_sequence({begin, segments[end - 1]->queries.end() - begin},
                                  std::span(eldest.keys).first(ranges));
      }
    }
    own = own_maker.finish(/*causal=*/true, window, device);
    shared = shared_maker.finish(/*causal=*/false, window, device);
  }

  static const Plan& of(const KernelCall& c) {
    const int64_t window = c.op<ops::AttentionBase>().window;
    return c.cache.get<Plan>(
        [&] { return Plan(trim_to_window(c.layout, window), window, c.device()); });
  }
};

// Between [T, H * D] and flash attention's [T, H, D rounded up].
struct Heads {
  int64_t width;

  Tensor split(const Tensor& x) const {
    return aligned(x.unflatten(1, {x.size(1) / width, width}));
  }
  Tensor join(const Tensor& x) const { return x.narrow(2, 0, width).flatten(1); }
};

// From the table alone, so that it can be replayed.
void attend_to_cache(const KernelCall& c, const KeyTable& table) {
  const auto& op = c.op<ops::Attention>();
  const Heads heads{op.head_dim};
  const Tensor end = table.first_key.narrow(0, -1, 1) + table.key_counts.narrow(0, -1, 1);
  // At 1 query, flash attention would regroup the heads, and the log-sum-exps that sinks need.
  const bool has_sinks = c.in.size() == 4;
  const Flash flash{at::arange(c.in[0].size(0) + 1, end.options()), at::cat({table.first_key, end}),
                    has_sinks ? 2 : 1, table.max_keys};
  const auto keys = [&](const Tensor& x) { return heads.split(x.index_select(0, table.key_rows)); };
  const auto [out, lse] =
      flash.forward(heads.split(c.in[0]), keys(c.in[1]), keys(c.in[2]), op.scale);
  c.set(0, heads.join(out));
  if (has_sinks) add_sinks(c.output(0), lse.t(), c.in[3]);
}

template <bool kWithCudnn>
void attention(const KernelCall& c) {
  const auto& op = c.op<ops::Attention>();
  if (c.in[0].size(0) == 0 || !Flash::takes(c.in[0], op.head_dim)) return run_widened_reference(c);
  if (!c.out[1].wanted && std::ssize(c.layout) == c.in[0].size(0) &&
      c.key_table(op.window).one_query_each)
    return attend_to_cache(c, c.key_table(op.window));

  const Heads heads{op.head_dim};
  const auto run = [&](const Call& call) {
    const Tensor q = heads.split(call.queries.of(c.in[0]));
    const auto by = [&](const auto& library) {
      return library.forward(q, heads.split(call.keys.of(c.in[1])),
                             heads.split(call.keys.of(c.in[2])), op.scale);
    };
    const Cudnn cudnn{call.flash};
    const auto [out, lse] = kWithCudnn && cudnn.takes(q) ? by(cudnn) : by(call.flash);
    return std::pair(out, lse.t());
  };
  const Plan& plan = Plan::of(c);
  const auto [out, lse] = run(*plan.own);
  if (plan.shared) {
    const Rows& rows = plan.shared->queries;
    const auto [more_out, more_lse] = run(*plan.shared);
    const Tensor total = at::logaddexp(rows.of(lse), more_lse);
    const Tensor share = (more_lse - total).exp().unsqueeze(2);
    rows.write(out, (rows.of(out) * (1 - share)).addcmul_(more_out, share));
    rows.write(lse, total);
  }
  c.set(0, heads.join(out));
  c.set(1, lse);
  if (c.in.size() == 4) add_sinks(c.output(0), c.output(1), c.in[3]);
}

// Given the merged output and log-sum-exp, each call's backward pass gives its keys' exact terms.
template <bool kWithCudnn>
void attention_grad(const KernelCall& c) {
  const auto& op = c.op<ops::AttentionGrad>();
  const Tensor &q = c.in[1], &k = c.in[2], &v = c.in[3];
  if (q.size(0) == 0 || !Flash::takes(q, op.head_dim)) return run_widened_reference(c);

  const Heads heads{op.head_dim};
  const auto run = [&](const Call& call) {
    const auto own = [&](const Tensor& x) { return heads.split(call.queries.of(x)); };
    const Tensor queries = own(q);
    const auto by = [&](const auto& library) {
      return library.backward(own(c.in[0]), queries, heads.split(call.keys.of(k)),
                              heads.split(call.keys.of(v)), own(c.in[4]),
                              call.queries.of(c.in[5]).t().contiguous(), op.scale);
    };
    const Cudnn cudnn{call.flash};
    std::array<Tensor, 3> grads = kWithCudnn && cudnn.takes(queries) ? by(cudnn) : by(call.flash);
    for (Tensor& grad : grads) grad = heads.join(grad);
    return grads;
  };
  const Plan& plan = Plan::of(c);
  std::array<Tensor, 3> sums = run(*plan.own);
  for (size_t i : {1, 2}) {
    if (plan.own->keys.are_all_of(k)) {
      if (plan.shared) sums[i] = widened(sums[i]);
    } else {
      const Tensor terms = widened(sums[i]);
      plan.own->keys.add(sums[i] = terms.new_zeros(k.sizes()), terms);
    }
  }
  if (plan.shared) {
    const std::array<Tensor, 3> more = run(*plan.shared);
    plan.shared->queries.add(sums[0], more[0]);
    for (size_t i : {1, 2}) plan.shared->keys.add(sums[i], more[i]);
  }
  for (size_t i = 0; i < sums.size(); ++i) c.set(i, sums[i]);
}

}  // namespace
}  // namespace aten

void add_aten_attention_kernels(KernelTable& table) {
  table["attention"] = aten::attention<false>;
  table["attention_grad"] = aten::attention_grad<false>;
}

void add_cudnn_kernels(KernelTable& table) {
  table["attention"] = aten::attention<true>;
  table["attention_grad"] = aten::attention_grad<true>;
}

}  // namespace treadle
