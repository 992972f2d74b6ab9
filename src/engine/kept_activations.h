// The activations that sampling keeps for the training that follows it.
#pragma once

#include <deque>
#include <memory>

#include "batch/prefix_index.h"
#include "passes/keep_activations.h"
#include "runtime/feed.h"

namespace treadle {

// Those of one rollout.
class Tape {
 public:
  // Of a rollout: its tokens, and those of them that are drawn from.
  struct Extent {
    int64_t tokens = 0;
    int64_t rows = 0;
  };

  Tape(const KeptNodes& nodes, Extent room);

  int64_t bytes() const;

  // Gives a pass of the sampler its tables and slots. Once a table is full, the rest is lost.
  void feed_sampler(Feed& feed, const Tokens& tokens, std::span<const int32_t> cache_slots,
                    const Targets& draws);
  // That pass has run to its end.
  void commit() { committed_ = {index_.size(), rows_}; }
  // Gives a micro-batch the same, and returns true, if all of its tokens are here.
  bool feed_trainer(RankBatch& batch) const;

 private:
  void feed_tables(Feed& feed, const std::vector<int32_t>& slots,
                   const std::vector<int32_t>& row_slots) const;

  Extent room_, committed_;
  TensorMap tables_;  // Each has one row more than the room, for what does not fit.
  PrefixIndex index_;
  std::vector<int32_t> row_of_token_;
  int64_t rows_ = 0;
};

// A model's tapes, within a budget. They are good until its weights change.
class KeptActivations {
 public:
  KeptActivations(KeptNodes nodes, int64_t budget_bytes)
      : nodes_(std::move(nodes)), budget_bytes_(budget_bytes) {}

  const KeptNodes& nodes() const { return nodes_; }

  // Whether every micro-batch has found a tape.
  bool feed_trainer(int64_t revision, std::span<RankBatch> batches) const;
  void clear() { tapes_.clear(); }

 private:
  friend class Recorder;

  KeptNodes nodes_;
  int64_t budget_bytes_;
  double drawn_share_ = 1;  // How much of its most tokens the last rollout drew.
  int64_t revision_ = 0;
  std::deque<std::shared_ptr<Tape>> tapes_;
};

// A rollout's side of that. It does nothing if no trainer wants a tape, or one is unlikely to fit.
class Recorder {
 public:
  struct Extent {
    int64_t prompts = 0;
    int64_t prompt_tokens = 0;
    double most_drawn = 0;  // The tokens that come after all of them.
  };

  Recorder() = default;
  Recorder(const std::weak_ptr<KeptActivations>& kept, int64_t revision, const Extent& extent);

  // What the rollout's graph is to write; null for nothing.
  const KeptNodes* nodes() const { return tape_ ? &kept_->nodes_ : nullptr; }

  // Before a pass, once the feed has its layout, and after it.
  void feed(Feed& feed, const Tokens& tokens, std::span<const int32_t> cache_slots,
            const Targets& draws);
  void commit(int64_t drawn);
  // After the last.
  void finish();

 private:
  std::shared_ptr<KeptActivations> kept_;
  std::shared_ptr<Tape> tape_;
  double most_drawn_ = 0, drawn_ = 0;
};

}  // namespace treadle
