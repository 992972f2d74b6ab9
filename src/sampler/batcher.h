// Continuous batching: decides what each pass of the model holds, and keeps what it drew.
#pragma once

#include <deque>
#include <list>
#include <span>

#include "batch/rows.h"
#include "sampler/cache_slots.h"
#include "sampler/sampling_options.h"

namespace treadle {

// One pass: a token from each running completion, then as much of the waiting prompts as fits.
struct DecodeBatch : PassSlots {
  Tokens tokens;
  std::vector<int32_t> positions;
  Targets draws;  // Their ids mean nothing.
  std::vector<double> uniforms;
  bool has_prefill = false;
};

// A prompt is prefilled once, and its last row draws the first token of every completion.
class Batcher {
 public:
  // No sequence grows beyond `position_limit`, which every prompt must leave room below. The
  // prompts' indices are `index_step` apart.
  Batcher(std::vector<Tokens> prompts, SamplingOptions options, int64_t position_limit,
          const SlotBytes& slot_bytes, double cache_bytes, int64_t index_step = 1);

  // The rows that the caches must have, by symbol.
  Sizes cache_sizes() const { return cache_.sizes(); }
  bool has_work() const { return !active_.empty() || next_prompt_ < prompts_.size(); }

  // Until `accept` is called it may be asked again, as after a cancelled pass.
  DecodeBatch next_batch();
  // Takes the results of the last batch's draws, and any `routing`, a row for each of its tokens.
  void accept(std::span<const int32_t> tokens, std::span<const float> logprobs,
              std::span<const float> entropy, std::span<const int32_t> routing = {});

  std::optional<Group> pop_finished();

 private:
  struct Sequence {
    CacheSlots::Holding held;
    bool done = false;
    std::vector<int16_t> routing;
  };

  struct ActiveGroup {
    Group group;
    int64_t max_tokens = 0;
    CacheSlots::GroupNeed need;
    CacheSlots::Holding prompt;
    int64_t prefilling = 0;  // Prompt tokens in the last batch.
    std::vector<Sequence> sequences;
    int64_t unfinished = 0;
    int64_t running = 0;  // The first unfinished completions. The others wait for room.
  };

  int64_t max_tokens_after(const Tokens& prompt) const;
  CacheSlots::GroupNeed need_of(const Tokens& prompt) const;
  std::vector<CacheSlots::GroupNeed> all_needs() const;

  void admit();
  void add_decode(ActiveGroup& active, DecodeBatch& batch);
  void add_prefill(ActiveGroup& active, DecodeBatch& batch);
  void add_draw(ActiveGroup& active, int64_t member, DecodeBatch& batch);
  void end_prefill_pass(ActiveGroup& active);
  void finish(ActiveGroup& active, int64_t member, FinishReason reason);

  std::vector<Tokens> prompts_;
  SamplingOptions options_;
  int64_t position_limit_;
  int64_t index_step_;
  CacheSlots cache_;
  size_t next_prompt_ = 0;
  int64_t running_ = 0;
  std::list<ActiveGroup> active_;
  std::vector<std::pair<ActiveGroup*, int64_t>> drawing_;
  std::vector<std::vector<int16_t>*> routes_;  // Where each token of the last batch is recorded.
  std::deque<Group> finished_;
};

}  // namespace treadle
