// The KV cache's slots, handed out in pages.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "batch/attention_layout.h"

namespace treadle {

// Room is promised before it is taken, so a running sequence never waits for a page.
class PagePool {
 public:
  static constexpr int32_t kPageSlots = 16;
  static int64_t pages_for(int64_t slots) { return (slots + kPageSlots - 1) / kPageSlots; }

  explicit PagePool(int64_t pages) : pages_(pages), unpromised_(pages) {}

  int64_t pages() const { return pages_; }
  bool has_room(int64_t pages) const { return pages <= unpromised_; }
  void promise(int64_t pages) { unpromised_ -= pages; }
  void withdraw(int64_t pages) { unpromised_ += pages; }

  // The lowest free page, so that memory which is never needed is never touched.
  int32_t take();
  void give_back(int32_t page) { returned_.insert(page); }

 private:
  int64_t pages_;
  int64_t unpromised_;
  int32_t never_used_ = 0;
  std::set<int32_t> returned_;
};

// The slots of one prompt, or of one completion. A completion starts a page of its own and reads
// its prompt's pages where they lie, so nothing is ever copied.
class PageList {
 public:
  // Holds the pages of the slots [begin, end), and no others. Neither bound may go back.
  void cover(PagePool& pool, int64_t begin, int64_t end);
  void release(PagePool& pool);

  int32_t slot(int64_t index) const;
  // Appends the slots [begin, end).
  void append_ranges(int64_t begin, int64_t end, std::vector<RowRange>& ranges) const;

 private:
  std::vector<int32_t> pages_;
  int64_t released_ = 0;  // The first so many are no longer held.
};

}  // namespace treadle
