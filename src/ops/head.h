// From hidden states to tokens. Both ops report log softmax(logits / temperature), computed alike.
#pragma once

#include "ops/collectives.h"
#include "ops/shares.h"

namespace treadle::ops {

// The head works through its rows in chunks, so the whole logits are never held.
struct HeadBase : Op {
  double temperature;
  double soft_cap = 0;  // If not 0, the logits go through SoftCap first.
  int64_t chunk_rows = 256;
  // The first chunks' logits are kept for the backward pass, up to this many elements; the other
  // chunks are computed again.
  int64_t kept_elements = int64_t{1} << 26;

  explicit HeadBase(double temperature) : temperature(temperature) {}
  std::string attributes() const override { return number_text(temperature); }
  // Adds the logits of `h` times `w`, which pass through memory a chunk at a time.
  OpCost with_logits(OpCost cost, const Type& h, const Type& w, const Sizes& sizes) const {
    const int64_t rows = h.dim(0).size(sizes);
    const double row_bytes = 1.0 * sizeof(float) * w.dim(0).size();
    cost.scratch_bytes = std::min(rows, chunk_rows) * row_bytes;
    cost.moved_bytes += 3 * rows * row_bytes;
    return cost;
  }
};

// Two more inputs may follow those of the head and of its gradient: a table of logits, and for each
// row of h its row there. A kernel may read those in place of computing h * w^T.
//
// (dlogprobs, h, w, target_rows, target_ids, lse, kept) -> (dh, dw)
struct LogProbHeadGrad final : HeadBase {
  explicit LogProbHeadGrad(const HeadBase& head) : HeadBase(head) {}
  std::string_view name() const override { return "logprob_head_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 7, 9);
    return {in[1], in[2].with_dtype(wide(in[1].dtype()))};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 2 * product_flops(in[1], in[2], sizes);
  }
  OpCost cost(const Operands& o) const override {
    OpCost cost = with_logits(Op::cost(o), o.in[1], o.in[2], o.sizes);
    if (o.out_bytes[1] == 0) cost.flops /= 2;  // The head is frozen.
    const int64_t repeated_rows = o.in[1].dim(0).size(o.sizes) - o.in[6].dim(0).size(o.sizes);
    cost.flops += 2.0 * repeated_rows * element_count(o.in[2].shape(o.sizes));
    return cost;
  }
};

// (logprobs[N], lse[shares * R], target_rows, target_ids, h, w) -> (logprobs[N], lse[R])
// Turns log-probabilities within a target's even share of the vocabulary into those within all of
// it. It takes the gradient straight to this rank's h and w, since the softmax's slope needs the
// joined lse.
struct JoinVocabulary final : HeadBase {
  int64_t shares;
  int64_t vocab;
  Value own_ids, kept;  // Only the backward pass reads them.

  JoinVocabulary(const HeadBase& head, int64_t shares, int64_t vocab, Value own_ids, Value kept)
      : HeadBase(head), shares(shares), vocab(vocab), own_ids(own_ids), kept(kept) {}
  std::string_view name() const override { return "join_vocabulary"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 6);
    return {in[0], in[1].with_dim(0, in[1].dim(0).over(shares))};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values& in = node.inputs;
    const Values grads = graph.add_all(
        LogProbHeadGrad(*this), {dy[0], in[4], in[5], in[2], own_ids, node.outputs[1], kept});
    return {{}, {}, {}, {}, grads[0], grads[1]};
  }
};

// (h[R, D], w[V, D], target_rows[N], target_ids[N]) -> (logprobs[N], lse[R], kept, best[R, 2])
// target_rows never decreases. The id -1 stands for a token outside w, and gets 0. `kept` are
// logits, and `best` has each row's largest logit, and the first id that has it.
struct LogProbHead final : HeadBase {
  using HeadBase::HeadBase;
  std::string_view name() const override { return "logprob_head"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 4, 6);
    require(in[0].dim(1) == in[1].dim(1), *this, in, "input and weight differ in width");
    require(is_index_list(in[2]) && in[2] == in[3], *this, in, "needs a row for each target");
    const DType dtype = wide(in[0].dtype());
    const int64_t vocab = in[1].dim(0).size();
    const int64_t kept_rows = kept_elements / vocab / chunk_rows * chunk_rows;
    return {in[2].with_dtype(dtype), Type(dtype, {in[0].dim(0)}),
            Type(dtype, {in[0].dim(0).at_most(kept_rows), vocab}), Type(dtype, {in[0].dim(0), 2})};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values &in = node.inputs, &out = node.outputs;
    return graph.add_all(LogProbHeadGrad(*this),
                         {dy[0], in[0], in[1], in[2], in[3], out[1], out[2]});
  }
  void shard(Sharder& s, const Node& node) const override {
    const Values& in = node.inputs;
    const Value h = s.varying(in[0]), w = s.local(in[1]), rows = s.whole(in[2]);
    const Value ids = s.whole(in[3]), own = ops::own_ids(s, in[1], ids);
    const Values share = s.graph.append(node.op, {h, w, rows, own});
    const Value logprobs = s.graph.add(AllReduce(s.groups(Axis::tp)), {share[0]});
    const Value lse = s.graph.add(AllGather(s.groups(Axis::tp)), {share[1]});
    const int64_t vocab = s.model.type(in[1]).dim(0).size();
    s.replace(node, std::make_shared<JoinVocabulary>(*this, s.mesh.tp, vocab, own, share[2]),
              {logprobs, lse, rows, ids, h, w}, ShardState::whole);
    s.define(node.outputs[3], s.graph.add(AllGather(s.groups(Axis::tp)), {share[3]}),
             ShardState::whole);
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return product_flops(in[0], in[1], sizes);
  }
  OpCost cost(const Operands& o) const override {
    return with_logits(Op::cost(o), o.in[0], o.in[1], o.sizes);
  }
};

// (best[shares * R, 2], target_rows[N], target_ids[N]) -> [N]: 1 where a target is its row's
// likeliest token, and else 0. Each even share of the vocabulary has a run of `best`.
struct IsLikeliest final : Op {
  int64_t vocab;
  int64_t shares;

  explicit IsLikeliest(int64_t vocab, int64_t shares = 1) : vocab(vocab), shares(shares) {}
  std::string_view name() const override { return "is_likeliest"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    return {in[1].with_dtype(in[0].dtype())};
  }
  void shard(Sharder& s, const Node& node) const override {
    Node own = node;
    own.op = std::make_shared<IsLikeliest>(vocab, s.mesh.tp);
    Op::shard(s, own);
  }
  bool is_differentiable() const override { return false; }
};

// (logits[R, V], rows[N], uniforms[N], rules[R, 4]) -> (tokens[N], logprobs[N], entropy[N])
// A row's rule is its temperature, top_k, top_p and min_p. Draw i takes row rows[i], cut to the
// top_k likeliest tokens (0: all), then to the fewest that hold top_p, with ties to the lower id,
// and then to those at least min_p times as likely as the likeliest. Going through those in order
// of id, it picks the first whose running share exceeds uniforms[i]. Log-probabilities and entropy
// ignore the cuts.
struct Sample final : Op {
  static constexpr int64_t kRuleWidth = 4;
  int64_t shares = 1;  // Of the vocabulary: log-probabilities round as JoinVocabulary's do.

  std::string_view name() const override { return "sample"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 4);
    require(is_index_list(in[1]) && in[2] == in[1].with_dtype(DType::f64), *this, in,
            "needs a row and a uniform number for each draw");
    require(in[3] == Type(DType::f64, {in[0].dim(0), kRuleWidth}), *this, in,
            "needs a rule for each row");
    const Type per_draw = in[1].with_dtype(in[0].dtype());
    return {in[1], per_draw, per_draw};
  }
  void shard(Sharder& s, const Node& node) const override {
    Node own = node;
    Sample sample = *this;
    sample.shares = s.mesh.tp;
    own.op = std::make_shared<Sample>(sample);
    Op::shard(s, own);
  }
  bool is_differentiable() const override { return false; }
};

// (logits[R, V], rows[N], tokens[N]) -> (ids[N, count], margins[N, count])
// The likeliest tokens of each draw's row, and how far their logits lie above the drawn token's.
struct TopTokens final : Op {
  int64_t count;

  explicit TopTokens(int64_t count) : count(count) {}
  std::string_view name() const override { return "top_tokens"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    return {Type(DType::i32, {in[1].dim(0), count}), Type(in[0].dtype(), {in[1].dim(0), count})};
  }
  bool is_differentiable() const override { return false; }
};

}  // namespace treadle::ops
