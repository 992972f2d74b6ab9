#include "backends/cpu/kernels/scratch.h"

#include <algorithm>
#include <new>

namespace treadle::cpu {
namespace {

constexpr std::align_val_t kCacheLine{64};

}  // namespace

Scratch::~Scratch() { ::operator delete(data_, kCacheLine); }

void Scratch::grow(int64_t count) {
  // Decoding asks for a little more at every step.
  const int64_t capacity = std::max(count, capacity_ + capacity_ / 2);
  void* grown = ::operator new(capacity * sizeof(float), kCacheLine);
  ::operator delete(data_, kCacheLine);
  data_ = static_cast<float*>(grown);
  capacity_ = capacity;
}

}  // namespace treadle::cpu
