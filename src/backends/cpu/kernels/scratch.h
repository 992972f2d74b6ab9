// Working memory for the kernels, which keep it in thread_local variables.
#pragma once

#include <cstdint>

namespace treadle::cpu {

// A buffer that only grows, so that a call allocates nothing once its sizes have been seen.
class Scratch {
 public:
  Scratch() = default;
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Room for `count` floats, on a cache line boundary. Its contents are undefined.
  float* reserve(int64_t count) {
    if (count > capacity_) grow(count);
    return data_;
  }

 private:
  void grow(int64_t count);

  float* data_ = nullptr;
  int64_t capacity_ = -1;  // So that even an empty buffer has an address.
};

}  // namespace treadle::cpu
