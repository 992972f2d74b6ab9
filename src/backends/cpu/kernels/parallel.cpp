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

}  // namespace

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
