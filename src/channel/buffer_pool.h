// Memory for received parts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace treadle::channel {

// Makes fresh memory several times cheaper to touch, if there is enough of it.
void prefer_huge_pages(void* memory, size_t size);

// Uninitialised memory, on huge pages where it is large enough. Throws std::bad_alloc.
std::shared_ptr<char> allocate_buffer(size_t size);

// Reuses large buffers, since faulting in fresh pages costs more than receiving into them.
// Buffers may outlive the pool and be dropped on any thread.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  // Keeps `spare_bytes` of unused buffers, or the last two if that is more.
  explicit BufferPool(uint64_t spare_bytes) : spare_bytes_(spare_bytes) {}

  std::shared_ptr<char> take(size_t size);

  // Frees the buffers that have lain unused since the previous call.
  void trim();

 private:
  struct Buffer {
    std::shared_ptr<char> memory;
    size_t capacity = 0;
    bool stale = false;
  };

  void put_back(Buffer buffer);

  const uint64_t spare_bytes_;
  std::mutex mutex_;
  std::vector<Buffer> spare_;  // the most recently used, and so the warmest, is last
};

}  // namespace treadle::channel
