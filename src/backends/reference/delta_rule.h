// The delta rule over a forest in ATen, in steps of some tokens.
//
// A Step takes the tokens of one or more sequences and their states, with heads leading:
// q and k [H, C, K], v [H, C, V], g and beta [H, C, 1], and the state [H, K, V].
#pragma once

#include <array>

#include "backends/backend.h"
#include "backends/reference/indices.h"
#include "ops/recurrent.h"

namespace treadle {

// The inputs that use_kv_cache appends to a recurrent op.
struct StateSlots {
  Tensor states, from, to;

  explicit StateSlots(const KernelCall& c)
      : states(c.in.last(3)[0]), from(c.in.last(3)[1]), to(c.in.last(3)[2]) {}

  // Of the segments that begin at these rows.
  Tensor read(RowRange rows) const {
    const Tensor slots = from.narrow(0, rows.begin, rows.length);
    return states.index_select(0, slots.clamp_min(0)).masked_fill_(slots.lt(0).unsqueeze(1), 0);
  }
  void write(RowRange rows, const Tensor& values) const {
    states.index_copy_(0, to.narrow(0, rows.begin, rows.length).to(at::kLong),
                       values.reshape({rows.length, -1}));
  }
};

// q, k, v, g and beta, or their gradients.
using DeltaInputs = std::array<Tensor, ops::DeltaRule::kInputs>;

// One token, as ops::DeltaRule states it.
struct TokenStep {
  static constexpr int64_t kTokens = 1;

  DeltaInputs in;
  Tensor decayed, error, update, state;

  TokenStep(DeltaInputs inputs, const Tensor& before) : in(std::move(inputs)) {
    const auto& [q, k, v, g, beta] = in;
    decayed = g.exp() * before;
    error = v - k.bmm(decayed);
    update = beta * error;
    state = decayed + k.mT() * update;
  }
  Tensor output() const { return in[0].bmm(state); }

  // Turns `dstate` into that of the state before.
  DeltaInputs backward(const Tensor& dout, Tensor& dstate) const {
    const auto& [q, k, v, g, beta] = in;
    const Tensor after = dstate + q.mT() * dout, dupdate = k.bmm(after), dv = beta * dupdate;
    const Tensor ddecayed = after - k.mT() * dv;
    dstate = g.exp() * ddecayed;
    return {dout.bmm(state.mT()), update.bmm(after.mT()) - dv.bmm(decayed.mT()), dv,
            (ddecayed * decayed).sum({1, 2}, true), (dupdate * error).sum(2, true)};
  }
};

template <typename Step>
class DeltaRuleWalk {
 public:
  // `first` is where q stands among the call's inputs.
  DeltaRuleWalk(const KernelCall& c, size_t first)
      : c_(c),
        heads_(c.in[first + 3].size(1)),
        key_dim_(c.op<ops::DeltaRuleBase>().key_dim),
        key_heads_(c.in[first].size(1) / key_dim_) {
    const at::ScalarType dtype = c.in[first + 3].scalar_type();
    for (size_t i = 0; i < in_.size(); ++i) {
      in_[i] = by_head(c.in[first + i].to(dtype), i < 2 ? key_heads_ : heads_);
      if (i < 2)
        in_[i] = in_[i].unsqueeze(1).expand({-1, heads_ / key_heads_, -1, -1}).flatten(0, 1);
    }
  }

  void forward() const {
    if (c_.in.size() > in_.size()) return decode(StateSlots(c_));
    const Tensor out = in_[2].new_empty(in_[2].sizes());
    walk_forest([&](RowRange rows, const Step& step, const Tensor&) {
      part(out, rows).copy_(step.output());
    });
    c_.set(0, by_token(out));
  }

  // The state is kept every kCheckpoint tokens, and computed again between.
  void backward() const {
    constexpr int32_t kCheckpoint = 64;
    std::map<int32_t, Tensor> checkpoints;  // By row.
    std::vector<bool> is_kept(in_[0].size(1));
    for (const AttentionSegment& segment : c_.layout) {
      for (RowRange rows : cut(segment.queries, kCheckpoint)) is_kept[rows.begin] = true;
    }
    walk_forest([&](RowRange rows, const Step&, const Tensor& before) {
      if (is_kept[rows.begin]) checkpoints[rows.begin] = before;
    });

    const Tensor dout = by_head(c_.in[0].type_as(in_[2]), heads_);
    DeltaInputs grads;
    for (size_t i = 0; i < in_.size(); ++i) grads[i] = in_[i].new_empty(in_[i].sizes());
    const std::vector<int32_t> parents = parents_of(c_.layout);
    std::vector<Tensor> dstates(parents.size(), zero_state());
    for (size_t index = parents.size(); index-- > 0;) {
      Tensor dstate = std::move(dstates[index]);
      for (auto blocks = cut(c_.layout[index].queries, kCheckpoint); !blocks.empty();
           blocks.pop_back()) {
        std::vector<std::pair<RowRange, Step>> steps;
        walk(blocks.back(), checkpoints.extract(blocks.back().begin).mapped(),
             [&](RowRange rows, const Step& step, const Tensor&) {
               steps.emplace_back(rows, step);
             });
        for (; !steps.empty(); steps.pop_back()) {
          const RowRange rows = steps.back().first;
          const DeltaInputs own = steps.back().second.backward(part(dout, rows), dstate);
          for (size_t i = 0; i < own.size(); ++i) part(grads[i], rows).copy_(own[i]);
        }
      }
      if (parents[index] >= 0) dstates[parents[index]] = dstates[parents[index]] + dstate;
    }
    for (size_t i = 0; i < grads.size(); ++i) {
      c_.set(i, by_token(i < 2 ? grads[i].unflatten(0, {key_heads_, heads_ / key_heads_}).sum(1)
                               : grads[i]));
    }
  }

 private:
  static Tensor part(const Tensor& x, RowRange rows) {
    return x.narrow(1, rows.begin, rows.length);
  }
  static std::vector<RowRange> cut(RowRange rows, int32_t length) {
    std::vector<RowRange> parts;
    for (int32_t row = rows.begin; row < rows.end(); row += length)
      parts.push_back({row, std::min(length, rows.end() - row)});
    return parts;
  }
  Tensor zero_state() const { return in_[2].new_zeros({heads_, key_dim_, in_[2].size(2)}); }

  // Calls visit(rows, their step, the state before them), and returns the last state.
  template <typename Visit>
  Tensor walk(RowRange all, Tensor state, Visit visit) const {
    for (RowRange rows : cut(all, Step::kTokens)) {
      DeltaInputs own;
      for (size_t i = 0; i < own.size(); ++i) own[i] = part(in_[i], rows);
      const Step step(own, state);
      visit(rows, step, state);
      state = step.state;
    }
    return state;
  }

  template <typename Visit>
  void walk_forest(Visit visit) const {
    const std::vector<int32_t> parents = parents_of(c_.layout);
    std::vector<Tensor> ends;
    ends.reserve(parents.size());
    for (size_t i = 0; i < parents.size(); ++i) {
      ends.push_back(
          walk(c_.layout[i].queries, parents[i] < 0 ? zero_state() : ends[parents[i]], visit));
    }
  }

  // The leading segments of one token go together, in a way that can be replayed.
  void decode(const StateSlots& slots) const {
    const int64_t value_dim = in_[2].size(2);
    const Tensor out = in_[2].new_empty(in_[2].sizes());
    const RowRange single{0, count_single_queries(c_.layout)};
    if (single.length > 0) {
      DeltaInputs own;
      for (size_t i = 0; i < own.size(); ++i)
        own[i] = part(in_[i], single).transpose(0, 1).flatten(0, 1).unsqueeze(1);
      const TokenStep step(own, slots.read(single).view({-1, key_dim_, value_dim}));
      part(out, single).copy_(step.output().view({-1, heads_, value_dim}).transpose(0, 1));
      slots.write(single, step.state);
    }
    for (const AttentionSegment& segment : std::span(c_.layout).subspan(single.length)) {
      const RowRange first{segment.queries.begin, 1};
      slots.write(first,
                  walk(segment.queries, slots.read(first).view({heads_, key_dim_, value_dim}),
                       [&](RowRange rows, const Step& step, const Tensor&) {
                         part(out, rows).copy_(step.output());
                       }));
    }
    c_.set(0, by_token(out));
  }

  const KernelCall& c_;
  int64_t heads_, key_dim_, key_heads_;
  DeltaInputs in_;  // [H, T, ...]
};

}  // namespace treadle
