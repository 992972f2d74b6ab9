#include "backends/cpu/kernels/parallel.h"

#include <omp.h>

#include <exception>

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

namespace treadle::cpu {
namespace {

// Some microseconds, a few times the price of a fork and a join.
constexpr int64_t kMinParallelCost = 30'000;

#if defined(__x86_64__)
class FlushDenormals {
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
};
#else
struct FlushDenormals {};  // Arm handles them at full speed.
#endif

uint64_t packed(int64_t begin, int64_t end) { return static_cast<uint64_t>(end) << 32 | begin; }

Span unpacked(uint64_t bounds) {
  const int64_t begin = static_cast<uint32_t>(bounds), end = static_cast<uint32_t>(bounds >> 32);
  return {begin, end - begin};
}

}  // namespace

WorkStealer::WorkStealer(int64_t count, int64_t threads) : parts_(threads) {
  for (int64_t i = 0; i < threads; ++i) {
    parts_[i].bounds.store(packed(part_begin(count, threads, i), part_begin(count, threads, i + 1)),
                           std::memory_order_relaxed);
  }
}

Span WorkStealer::take(int64_t thread, int64_t most) {
  Part& own = parts_[thread];
  while (true) {
    uint64_t bounds = own.bounds;
    const Span left = unpacked(bounds), taken{left.begin, std::min(most, left.length)};
    if (left.length == 0 && !steal_for(own)) return {};
    if (left.length > 0 &&
        own.bounds.compare_exchange_weak(bounds, packed(taken.end(), left.end()))) {
      return taken;
    }
  }
}

// Only a thread itself writes to its part while that is empty.
bool WorkStealer::steal_for(Part& thief) {
  while (true) {
    Part* victim = nullptr;
    uint64_t bounds = 0;
    for (Part& part : parts_) {
      if (const uint64_t own = part.bounds; unpacked(own).length > unpacked(bounds).length) {
        victim = &part;
        bounds = own;
      }
    }
    if (victim == nullptr) return false;
    const Span left = unpacked(bounds);
    const int64_t middle = left.begin + left.length / 2;
    if (victim->bounds.compare_exchange_weak(bounds, packed(left.begin, middle))) {
      thief.bounds = packed(middle, left.end());
      return true;
    }
  }
}

// Never a count in between: libgomp ends the threads that a smaller team leaves out.
int64_t threads_for(int64_t cost) {
  return cost < kMinParallelCost || omp_in_parallel() ? 1 : omp_get_max_threads();
}

void run_tasks(int64_t count, int64_t cost, void (*run)(const void*, int64_t), const void* body) {
  if (count <= 1 || threads_for(cost) == 1) {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t i = 0; i < count; ++i) run(body, i);
    return;
  }
  std::exception_ptr error;
#pragma omp parallel for schedule(dynamic)
  for (int64_t i = 0; i < count; ++i) {
    [[maybe_unused]] const FlushDenormals flush;
    try {
      run(body, i);
    } catch (...) {
#pragma omp critical(treadle_task_error)
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace treadle::cpu
