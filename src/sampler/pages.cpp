#include "sampler/pages.h"

#include <algorithm>

namespace treadle {

bool PagePool::promise(int64_t pages) {
  if (pages > unpromised_) return false;
  unpromised_ -= pages;
  return true;
}

int32_t PagePool::take() {
  return returned_.empty() ? never_used_++ : returned_.extract(returned_.begin()).value();
}

void PageList::grow(PagePool& pool, int64_t slots) {
  while (std::ssize(pages_) < PagePool::pages_for(slots)) pages_.push_back(pool.take());
}

void PageList::release(PagePool& pool) {
  for (int32_t page : pages_) pool.give_back(page);
  pages_.clear();
}

int32_t PageList::slot(int64_t index) const {
  return pages_[index / PagePool::kPageSlots] * PagePool::kPageSlots +
         static_cast<int32_t>(index % PagePool::kPageSlots);
}

void PageList::append_ranges(int64_t slots, std::vector<RowRange>& ranges) const {
  for (int64_t first = 0; first < slots; first += PagePool::kPageSlots) {
    const auto length =
        static_cast<int32_t>(std::min<int64_t>(PagePool::kPageSlots, slots - first));
    if (first > 0 && ranges.back().end() == slot(first)) {
      ranges.back().length += length;
    } else {
      ranges.push_back({slot(first), length});
    }
  }
}

}  // namespace treadle
