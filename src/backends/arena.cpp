#include "backends/arena.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/round_up.h"

namespace treadle {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kSlabBytes = size_t{1} << 30;

size_t aligned_bytes(const Shape& shape, at::ScalarType dtype) {
  const size_t bytes = element_count(shape) * c10::elementSize(dtype);
  return std::max(kAlignment, round_up(bytes, kAlignment));
}

std::shared_ptr<char> map_pages(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, bytes, MADV_HUGEPAGE);  // Only a hint.
  return {static_cast<char*>(memory), [bytes](char* start) { munmap(start, bytes); }};
}

}  // namespace

std::shared_ptr<Arena> Arena::shared(Device device) {
  if (!device.is_cpu()) return std::make_shared<Arena>(device);
  static std::mutex mutex;
  static std::weak_ptr<Arena> current;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Arena> arena = current.lock();
  if (!arena) current = arena = std::make_shared<Arena>();
  return arena;
}

Tensor Arena::allocate(const Shape& shape, at::ScalarType dtype) {
  if (!device_.is_cpu()) return at::empty(shape, at::device(device_).dtype(dtype));
  const size_t bytes = aligned_bytes(shape, dtype);
  const auto release = [arena = shared_from_this(), bytes](void* block) {
    arena->give_back(static_cast<char*>(block), bytes);
  };
  return at::from_blob(take(bytes), shape, release, at::TensorOptions(dtype), at::Device(at::kCPU));
}

char* Arena::take(size_t bytes) {
  const std::lock_guard lock(mutex_);
  for (Slab& slab : slabs_) {
    for (auto [offset, length] : slab.gaps) {
      if (length < bytes) continue;
      slab.gaps.erase(offset);
      if (length > bytes) slab.gaps.emplace(offset + bytes, length - bytes);
      return slab.memory.get() + offset;
    }
  }
  // Empty slabs have proved too small, so they go before a larger one comes.
  std::erase_if(slabs_, [](const Slab& slab) {
    return !slab.gaps.empty() && slab.gaps.begin()->second == slab.bytes;
  });
  const size_t size = std::max(bytes, kSlabBytes);
  Slab& slab = slabs_.emplace_back(Slab{map_pages(size), size, {}});
  if (size > bytes) slab.gaps.emplace(bytes, size - bytes);
  return slab.memory.get();
}

void Arena::give_back(char* block, size_t bytes) {
  const std::lock_guard lock(mutex_);
  Slab& slab = *std::ranges::find_if(slabs_, [&](const Slab& candidate) {
    return block >= candidate.memory.get() && block < candidate.memory.get() + candidate.bytes;
  });
  auto gap = slab.gaps.emplace(block - slab.memory.get(), bytes).first;
  const auto absorb_next = [&](auto left) {
    const auto right = std::next(left);
    if (right == slab.gaps.end() || left->first + left->second != right->first) return;
    left->second += right->second;
    slab.gaps.erase(right);
  };
  absorb_next(gap);
  if (gap != slab.gaps.begin()) absorb_next(std::prev(gap));
}

Tensor allocate_zeros(const Shape& shape, at::ScalarType dtype, Device device) {
  if (!device.is_cpu()) return at::zeros(shape, at::device(device).dtype(dtype));
  std::shared_ptr<char> memory = map_pages(aligned_bytes(shape, dtype));
  return at::from_blob(
      memory.get(), shape, [memory](void*) {}, at::TensorOptions(dtype), at::Device(at::kCPU));
}

}  // namespace treadle
