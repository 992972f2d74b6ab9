#include "sampler/cache_slots.h"

#include <algorithm>

#include "batch/symbols.h"
#include "ops/attention.h"

namespace treadle {
namespace {

constexpr double kMaxPages = 0x1p30 / PagePool::kPageSlots;  // Slots are 32-bit.

// The first key that the token at `index` sees. It is negative where that lies in the prompt.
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

CacheSlots::CacheSlots(const SlotBytes& slot_bytes, double bytes,
                       std::span<const GroupNeed> groups) {
  std::vector<double> page_bytes;
  for (const auto& [window, each] : slot_bytes.keys) {
    windows_.push_back(window);
    page_bytes.push_back(each * PagePool::kPageSlots);
  }
  if (slot_bytes.state) {
    windows_.push_back(kStatePool);
    page_bytes.push_back(*slot_bytes.state);
  }
  std::vector<double> all(windows_.size());
  std::vector<int64_t> least(windows_.size());
  double all_bytes = 0;
  for (size_t pool = 0; pool < windows_.size(); ++pool) {
    for (const GroupNeed& group : groups) {
      const int64_t own = pages_for(pool, group.prompt), each = pages_for(pool, group.completion);
      all[pool] += own + 1.0 * group.count * each;
      least[pool] = std::max(least[pool], own + each);
    }
    all_bytes += all[pool] * page_bytes[pool];
  }
  for (size_t pool = 0; pool < windows_.size(); ++pool) {
    const bool is_cut = all_bytes > bytes && page_bytes[pool] > 0;
    const double pages = std::min(is_cut ? all[pool] * bytes / all_bytes : all[pool], kMaxPages);
    pools_.emplace_back(std::max(least[pool], static_cast<int64_t>(pages)));
  }
}

int64_t CacheSlots::pages_for(size_t pool, Need need) const {
  const int64_t window = windows_[pool], all = PagePool::pages_for(need.tokens);
  if (window == kStatePool) return need.tokens > 0 ? 1 : 0;
  // The slots that are held may begin anywhere in a page.
  return window == 0 ? all : std::min(all, PagePool::pages_for(window - 1 + need.at_once) + 1);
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

bool CacheSlots::promise(std::initializer_list<Need> needs) {
  std::vector<int64_t> pages(pools_.size());
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    for (Need need : needs) pages[pool] += pages_for(pool, need);
    if (!pools_[pool].has_room(pages[pool])) return false;
  }
  for (size_t pool = 0; pool < pools_.size(); ++pool) pools_[pool].promise(pages[pool]);
  return true;
}

void CacheSlots::withdraw(Need need) {
  for (size_t pool = 0; pool < pools_.size(); ++pool) pools_[pool].withdraw(pages_for(pool, need));
}

void CacheSlots::begin(PassSlots& pass) const {
  for (int64_t window : windows_) {
    if (window != kStatePool) pass.keys[window];
  }
}

void CacheSlots::add_segment(RowRange queries, const Holding* prompt, Holding& own,
                             PassSlots& pass) {
  own.pages.resize(pools_.size());
  const int64_t end = own.length + queries.length;
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    if (windows_[pool] == kStatePool) {
      if (own.state < 0) own.state = pools_[pool].take();
      const int32_t from = own.length > 0 ? own.state : prompt ? prompt->state : -1;
      pass.states_from.resize(queries.end(), from);
      pass.states_to.resize(queries.end(), own.state);
      continue;
    }
    const int64_t first = first_seen(own.length, windows_[pool]);
    PassSlots::Keys& keys = pass.keys[windows_[pool]];
    std::vector<RowRange>& ranges = keys.layout.emplace_back(AttentionSegment{queries, {}}).keys;
    if (prompt) {
      prompt->pages[pool].append_ranges(std::max<int64_t>(prompt->length + first, 0),
                                        prompt->length, ranges);
    }
    PageList& pages = own.pages[pool];
    pages.cover(pools_[pool], first, end);
    pages.append_ranges(std::max<int64_t>(first, 0), end, ranges);
    for (int64_t index = own.length; index < end; ++index) keys.slots.push_back(pages.slot(index));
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
