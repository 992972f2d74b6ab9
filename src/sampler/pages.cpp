#include "sampler/pages.h"

#include <algorithm>

namespace treadle {

int32_t PagePool::take() {
  return returned_.empty() ? never_used_++ : returned_.extract(returned_.begin()).value();
}

void PageList::cover(PagePool& pool, int64_t begin, int64_t end) {
  while (released_ < std::min(begin / PagePool::kPageSlots, std::ssize(pages_))) {
    pool.give_back(pages_[released_++]);
  }
  while (std::ssize(pages_) < PagePool::pages_for(end)) pages_.push_back(pool.take());
}

void PageList::release(PagePool& pool) {
  for (; released_ < std::ssize(pages_); ++released_) pool.give_back(pages_[released_]);
}

int32_t PageList::slot(int64_t index) const {
  return pages_[index / PagePool::kPageSlots] * PagePool::kPageSlots +
         static_cast<int32_t>(index % PagePool::kPageSlots);
}

void PageList::append_ranges(int64_t begin, int64_t end, std::vector<RowRange>& ranges) const {
  for (int64_t first = begin; first < end;) {
    const auto length = static_cast<int32_t>(
        std::min(PagePool::kPageSlots - first % PagePool::kPageSlots, end - first));
    if (first > begin && ranges.back().end() == slot(first)) {
      ranges.back().length += length;
    } else {
      ranges.push_back({slot(first), length});
    }
    first += length;
  }
}

}  // namespace treadle
