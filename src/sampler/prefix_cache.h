// The sampler's cache as a tree of runs of tokens, which sequences share by their prefixes.
#pragma once

#include <list>

#include "batch/forest.h"
#include "sampler/cache_slots.h"

namespace treadle {

// A run is counted by reference. One that nothing uses stays until its pages are needed.
class PrefixCache {
 public:
  struct Run;
  // The place after the first `length` tokens of a run, or the start if that is null.
  struct Place {
    Run* run = nullptr;
    int64_t length = 0;

    int64_t position() const { return run ? run->start + length : 0; }
  };
  struct Run {
    Place parent;
    int64_t start = 0;  // The position of its first token.
    Tokens tokens;      // Some may wait to be computed.
    CacheSlots::Holding held;
    int64_t planned = 0;           // Those of them that are in the pass being made.
    std::vector<int16_t> routing;  // Of the computed ones, if it is recorded.

   private:
    friend class PrefixCache;
    int64_t users_ = 1;  // Sequences and children.
    std::vector<Run*> children_;
    std::list<Run>::iterator self_;
  };

  explicit PrefixCache(CacheSlots slots) : slots(std::move(slots)) {}

  CacheSlots slots;

  // The end of the longest start of `tokens` that is worth going on from.
  Place find(std::span<const int32_t> tokens) const;
  // A new run, which the caller uses until `release`. Others find it only after `share`, and from
  // then on it must not grow.
  Run& add(Place parent, std::span<const int32_t> tokens);
  void share(Run& run);
  void release(Run& run);

  // As CacheSlots::cover, but it drops unused runs for room, those unused for longest first.
  bool cover(Run& run, int64_t end);
  void drop_unused();

 private:
  std::vector<Run*>& siblings(const Run& run) {
    return run.parent.run ? run.parent.run->children_ : roots_;
  }
  // Returns its parent, which has lost a user.
  Run* erase(Run& run);
  void drop_oldest();

  std::list<Run> used_, unused_;
  std::vector<Run*> roots_;
};

}  // namespace treadle
