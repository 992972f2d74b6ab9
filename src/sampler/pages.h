// The KV cache's slots, handed out in pages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <vector>

#include "batch/attention_layout.h"

namespace treadle {

class PagePool {
 public:
  static constexpr int32_t kPageSlots = 16;
  static int64_t pages_for(int64_t slots) { return (slots + kPageSlots - 1) / kPageSlots; }

  int64_t pages() const { return pages_; }
  int64_t free_pages() const { return pages_ - never_used_ + std::ssize(returned_); }
  void grow_to(int64_t pages) { pages_ = std::max(pages_, pages); }

  // The lowest free page, so that memory which is never needed is never touched.
  int32_t take();
  void give_back(int32_t page) { returned_.insert(page); }

 private:
  int64_t pages_ = 0;
  int32_t never_used_ = 0;
  std::set<int32_t> returned_;
};

// The slots of one run of tokens. It starts a page of its own, and what continues it reads its
// pages where they lie, so nothing is ever copied.
class PageList {
 public:
  // Holds the pages of the slots [begin, end), and no others. Neither bound may go back.
  void cover(PagePool& pool, int64_t begin, int64_t end);
  void release(PagePool& pool);
  // How many more pages it takes to cover the slots before `end`.
  int64_t lacking(int64_t end) const { return PagePool::pages_for(end) - std::ssize(pages_); }

  int32_t slot(int64_t index) const;
  // Appends the slots [begin, end).
  void append_ranges(int64_t begin, int64_t end, std::vector<RowRange>& ranges) const;

 private:
  std::vector<int32_t> pages_;
  int64_t released_ = 0;  // The first so many are no longer held.
};

}  // namespace treadle
