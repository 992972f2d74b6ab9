#include "sampler/cache_slots.h"

#include <algorithm>

#include "batch/symbols.h"
#include "ops/attention.h"

namespace treadle {
namespace {

constexpr int64_t kMaxPages = (1 << 30) / PagePool::kPageSlots;  // Slots are 32-bit.

// The first key that the token at `index` sees. It is negative where that lies in an earlier run.
int64_t first_seen(int64_t index, int64_t window) {
  return window == 0 ? -INT32_MAX : index + 1 - window;
}

}  // namespace

SlotBytes SlotBytes::of(const Graph& model) {
  SlotBytes pools;
  for (const Node& node : model.nodes()) {
    const LayerState state = node.op->layer_state(model.types(node.inputs));
    if (node.as<ops::Keys>()) pools.keys[state.window] = 0;
    if (state.width > 0) pools.state = 0;
  }
  return pools;
}

std::map<std::string, double*> SlotBytes::by_symbol() {
  std::map<std::string, double*> pools;
  for (auto& [window, bytes] : keys) pools[for_window(symbols::kKeys, window)] = &bytes;
  if (state) pools[symbols::kStates] = &*state;
  return pools;
}

CacheSlots::CacheSlots(const SlotBytes& slot_bytes, double bytes) : bytes_(bytes) {
  for (const auto& [window, each] : slot_bytes.keys) {
    windows_.push_back(window);
    page_bytes_.push_back(each * PagePool::kPageSlots);
  }
  if (slot_bytes.state) {
    windows_.push_back(kStatePool);
    page_bytes_.push_back(*slot_bytes.state);
  }
  pools_.resize(windows_.size());
}

CacheSlots::Pages CacheSlots::pages_for(int64_t tokens, int64_t at_once) const {
  Pages pages;
  for (int64_t window : windows_) {
    const int64_t all = PagePool::pages_for(tokens);
    // A window's slots may begin anywhere in a page.
    pages.push_back(window == kStatePool ? std::min<int64_t>(tokens, 1)
                    : window == 0        ? all
                                  : std::min(all, PagePool::pages_for(window - 1 + at_once) + 1));
  }
  return pages;
}

void CacheSlots::reserve(const Pages& wanted, const Pages& least) {
  Pages more(pools_.size());
  double room = bytes_, asked = 0;
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    pools_[pool].grow_to(least[pool]);
    const int64_t pages = pools_[pool].pages();
    // By half at least, since growing copies the cache.
    if (wanted[pool] > pages)
      more[pool] = std::min(std::max(wanted[pool], pages + pages / 2), kMaxPages) - pages;
    room -= pages * page_bytes_[pool];
    asked += more[pool] * page_bytes_[pool];
  }
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const bool is_cut = asked > room && page_bytes_[pool] > 0 && more[pool] > 0;
    const double share = is_cut ? std::max(room, 0.0) / asked : 1;
    pools_[pool].grow_to(pools_[pool].pages() + static_cast<int64_t>(share * more[pool]));
  }
}

Sizes CacheSlots::sizes() const {
  Sizes sizes;
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    if (windows_[pool] == kStatePool) {
      sizes[symbols::kStates] = pools_[pool].pages();
    } else {
      sizes[for_window(symbols::kKeys, windows_[pool])] =
          pools_[pool].pages() * PagePool::kPageSlots;
    }
  }
  return sizes;
}

bool CacheSlots::cover(Holding& own, int64_t end) {
  own.pages.resize(pools_.size());
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const int64_t lacking =
        windows_[pool] == kStatePool ? int64_t{own.state < 0} : own.pages[pool].lacking(end);
    if (lacking > pools_[pool].free_pages()) return false;
  }
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    if (windows_[pool] != kStatePool) {
      own.pages[pool].cover(pools_[pool], first_seen(own.length, windows_[pool]), end);
    } else if (own.state < 0) {
      own.state = pools_[pool].take();
    }
  }
  return true;
}

void CacheSlots::begin(PassSlots& pass) const {
  for (int64_t window : windows_) {
    if (window != kStatePool) pass.keys[window];
  }
}

void CacheSlots::add_segment(RowRange queries, std::span<const Part> path, const Holding& own,
                             int64_t first, PassSlots& pass) const {
  const int64_t end = first + queries.length;
  int64_t before = 0;
  for (const Part& part : path) before += part.length;
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    if (windows_[pool] == kStatePool) {
      const int32_t from = first > 0 ? own.state : path.empty() ? -1 : path.back().holding->state;
      pass.states_from.resize(queries.end(), from);
      pass.states_to.resize(queries.end(), own.state);
      continue;
    }
    PassSlots::Keys& keys = pass.keys[windows_[pool]];
    std::vector<RowRange>& ranges = keys.layout.emplace_back(AttentionSegment{queries, {}}).keys;
    int64_t seen = first_seen(first, windows_[pool]) + before;  // Within the next part.
    for (const auto& [holding, length] : path) {
      holding->pages[pool].append_ranges(std::max<int64_t>(seen, 0), length, ranges);
      seen -= length;
    }
    own.pages[pool].append_ranges(std::max<int64_t>(seen, 0), end, ranges);
    for (int64_t index = first; index < end; ++index)
      keys.slots.push_back(own.pages[pool].slot(index));
  }
}

void CacheSlots::advance(Holding& own, int64_t tokens) {
  own.length += tokens;
  for (size_t pool = 0; pool < own.pages.size(); ++pool) {
    if (windows_[pool] == kStatePool) continue;
    own.pages[pool].cover(pools_[pool], first_seen(own.length, windows_[pool]), own.length);
  }
}

void CacheSlots::release(Holding& own) {
  for (size_t pool = 0; pool < own.pages.size(); ++pool) own.pages[pool].release(pools_[pool]);
  if (own.state >= 0) pools_.back().give_back(std::exchange(own.state, -1));
}

}  // namespace treadle
