// Continuous batching: decides what each pass of the model holds, and follows what it drew.
#pragma once

#include <memory>
#include <set>

#include "sampler/prefix_cache.h"
#include "sampler/request.h"

namespace treadle {

// One pass: a token from each sequence that decodes, then as much of the prompts as fits.
struct DecodeBatch : PassSlots {
  Tokens tokens;
  std::vector<int32_t> positions;
  Targets draws;  // Each has a row of its own. Their ids mean nothing.
  std::vector<double> uniforms;
  std::vector<double> rules;  // See ops::Sample.
  bool has_prefill = false;
};

// Each completion is a sequence, and older ones go first. A sequence finds all but its last token
// in the cache, or adds them for others to find. It takes pages as it goes. When none are left, the
// youngest sequence is set aside, and later computed again.
class Batcher {
 public:
  // No sequence grows beyond `position_limit`, which every prompt must leave room below.
  Batcher(const SamplerOptions& options, int64_t position_limit, CacheSlots slots);
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;

  void submit(int64_t id, Request request);
  // An id that it does not have is passed over.
  void abort(int64_t id);
  bool has_work() const { return !jobs_.empty(); }
  // Forgets all that has been computed, as after a pass that did not end.
  void clear_cache();

  // `accept` or `clear_cache` must follow.
  DecodeBatch next_batch();
  // The rows that the caches must have for that batch, by symbol. They never shrink.
  Sizes cache_sizes() const { return cache_.slots.sizes(); }
  // Takes the batch's draws, of which it fills in whose they are and whether they end, and any
  // `routing`, a row for each of its tokens.
  void accept(std::span<Draw> draws, std::span<const int32_t> routing = {});

 private:
  using Run = PrefixCache::Run;
  struct Job {
    Request request;
    int64_t first_sequence = 0;
    int64_t unfinished = 0;
    CacheSlots::Pages most;  // What all its sequences may come to hold.
  };
  struct Sequence {
    int64_t job = 0;
    Tokens drawn;
    Run* own = nullptr;  // While it runs: its last tokens, which no other has.
  };

  void start(int64_t number);
  void set_aside(int64_t number);
  void remove(int64_t number);
  // Each returns whether the pass now holds all that was asked.
  bool add_tokens(PrefixCache::Place end, DecodeBatch& batch);
  bool add_draw(int64_t number, DecodeBatch& batch);
  bool add_prefill(int64_t number, DecodeBatch& batch);
  void fill(DecodeBatch& batch);

  SamplerOptions options_;
  int64_t position_limit_;
  PrefixCache cache_;
  CacheSlots::Pages wanted_, least_;  // By all jobs, and by any one sequence alone.
  std::map<int64_t, Job> jobs_;
  std::map<int64_t, Sequence> sequences_;
  std::set<int64_t> running_, waiting_;
  int64_t next_number_ = 0;
  bool is_full_ = false;  // Since pages ran out, no sequence has ended.

  // Of the last batch.
  std::vector<std::pair<Run*, int64_t>> segments_;
  std::vector<int64_t> drawing_;
};

}  // namespace treadle
