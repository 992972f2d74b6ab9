#include "measure.h"

#include <sys/mman.h>

#include <new>

#include "backends/cpu/kernels/parallel.h"

namespace treadle::cpu {

Buffer random_floats(int64_t count) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t bytes = round_up(count * 4, kHugePage);
  Buffer buffer(static_cast<float*>(std::aligned_alloc(kHugePage, bytes)), std::free);
  if (!buffer) throw std::bad_alloc();
  madvise(buffer.get(), bytes, MADV_HUGEPAGE);
  for (int64_t i = 0; i < count; ++i) {
    buffer[i] = static_cast<float>(static_cast<int32_t>(i * 2654435761)) * 0x1p-31f;
  }
  return buffer;
}

void report_flops(benchmark::State& state, int64_t flops) {
  state.counters["FLOP"] = {static_cast<double>(flops),
                            benchmark::Counter::kIsIterationInvariantRate};
  state.SetLabel(std::string(fastest().name));
}

}  // namespace treadle::cpu
