// Memory for activations and caches.
#pragma once

#include <memory>
#include <mutex>

#include "backends/device.h"

namespace treadle {

// Hands out tensors from large mappings that it keeps, lowest address first. So a step after the
// first takes no page fault, and the KV cache of sampling and the activations of training occupy
// the same pages in turn. On a GPU, torch's caching allocator does that job.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  explicit Arena(Device device = at::kCPU) : device_(device) {}
  // The process's arena. Its memory goes back to the system with its last user.
  static std::shared_ptr<Arena> shared(Device device = at::kCPU);

  Device device() const { return device_; }
  // Uninitialised.
  Tensor allocate(const Shape& shape, at::ScalarType dtype);

 private:
  struct Slab {
    std::shared_ptr<char> memory;
    size_t bytes = 0;
    std::map<size_t, size_t> gaps;  // Offset to length.
  };

  char* take(size_t bytes);
  void give_back(char* block, size_t bytes);

  Device device_;
  std::mutex mutex_;
  std::vector<Slab> slabs_;
};

// A tensor of zeros on pages of its own. The host's cost nothing until they are written.
Tensor allocate_zeros(const Shape& shape, at::ScalarType dtype, Device device);

}  // namespace treadle
