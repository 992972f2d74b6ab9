#include "sampler/prefix_cache.h"

#include <algorithm>

namespace treadle {

PrefixCache::Place PrefixCache::find(std::span<const int32_t> tokens) const {
  Place best;
  // Runs that were sampled side by side may begin alike, so every branch that fits is followed.
  std::vector<Run*> open = roots_;
  while (!open.empty()) {
    Run* run = open.back();
    open.pop_back();
    const auto rest = tokens.subspan(run->start);
    const int64_t common = std::ranges::mismatch(rest, run->tokens).in1 - rest.begin();
    if (common == 0) continue;
    // A few tokens are not worth keeping all of a run's pages for.
    const bool is_usable = common == std::ssize(run->tokens) ||
                           (slots.keeps_every_token() && common >= PagePool::kPageSlots);
    if (is_usable && run->start + common > best.position()) best = {run, common};
    for (Run* child : run->children_) {
      if (child->parent.length <= common) open.push_back(child);
    }
  }
  return best;
}

PrefixCache::Run& PrefixCache::add(Place parent, std::span<const int32_t> tokens) {
  if (parent.run && parent.run->users_++ == 0)
    used_.splice(used_.end(), unused_, parent.run->self_);
  Run& run = used_.emplace_back();
  run.parent = parent;
  run.start = parent.position();
  run.tokens.assign(tokens.begin(), tokens.end());
  run.self_ = std::prev(used_.end());
  return run;
}

void PrefixCache::share(Run& run) { siblings(run).push_back(&run); }

void PrefixCache::release(Run& first) {
  for (Run* run = &first; run && --run->users_ == 0; run = erase(*run)) {
    unused_.splice(unused_.end(), used_, run->self_);
    run->tokens.resize(run->held.length);
    if (!run->tokens.empty()) return;
  }
}

PrefixCache::Run* PrefixCache::erase(Run& run) {
  Run* parent = run.parent.run;
  slots.release(run.held);
  std::erase(siblings(run), &run);
  unused_.erase(run.self_);
  return parent;
}

void PrefixCache::drop_oldest() {
  if (Run* parent = erase(unused_.front())) release(*parent);
}

bool PrefixCache::cover(Run& run, int64_t end) {
  while (!slots.cover(run.held, end)) {
    if (unused_.empty()) return false;
    drop_oldest();
  }
  return true;
}

void PrefixCache::drop_unused() {
  while (!unused_.empty()) drop_oldest();
}

}  // namespace treadle
