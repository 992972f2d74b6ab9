#include "channel/buffer_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace treadle::channel {
namespace {

constexpr size_t kPooledFrom = 64 << 10;
constexpr size_t kPage = 4 << 10;
constexpr size_t kHugePage = 2 << 20;

}  // namespace

void prefer_huge_pages(void* memory, size_t size) {
  if (std::align(kHugePage, kHugePage, memory, size)) madvise(memory, size, MADV_HUGEPAGE);
}

std::shared_ptr<char> allocate_buffer(size_t size) {
  void* memory = nullptr;
  if (size < kPooledFrom) {
    memory = std::malloc(std::max<size_t>(size, 1));
  } else if (posix_memalign(&memory, size < kHugePage ? kPage : kHugePage, size) != 0) {
    memory = nullptr;
  }
  if (memory == nullptr) throw std::bad_alloc();
  prefer_huge_pages(memory, size);
  return {static_cast<char*>(memory), std::free};
}

std::shared_ptr<char> BufferPool::take(size_t size) {
  if (size < kPooledFrom) return allocate_buffer(size);
  Buffer buffer;
  {
    const std::lock_guard lock(mutex_);
    const auto fit = std::find_if(spare_.rbegin(), spare_.rend(), [&](const Buffer& spare) {
      return spare.capacity >= size && spare.capacity / 2 < size;
    });
    if (fit != spare_.rend()) {
      buffer = {std::move(fit->memory), fit->capacity};
      spare_.erase(std::next(fit).base());
    }
  }
  if (!buffer.memory) buffer = {allocate_buffer(size), size};
  char* data = buffer.memory.get();
  return {data, [home = weak_from_this(), buffer = std::move(buffer)](char*) mutable {
            if (const auto pool = home.lock()) pool->put_back(std::move(buffer));
          }};
}

void BufferPool::put_back(Buffer buffer) {
  const std::lock_guard lock(mutex_);
  spare_.push_back(std::move(buffer));
  uint64_t total = 0;
  for (const Buffer& spare : spare_) total += spare.capacity;
  while (total > spare_bytes_ && spare_.size() > 2) {
    total -= spare_.front().capacity;
    spare_.erase(spare_.begin());
  }
}

void BufferPool::trim() {
  const std::lock_guard lock(mutex_);
  std::erase_if(spare_, [](const Buffer& spare) { return spare.stale; });
  for (Buffer& spare : spare_) spare.stale = true;
}

}  // namespace treadle::channel
