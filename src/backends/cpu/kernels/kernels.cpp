#include "backends/cpu/kernels/kernels.h"

#include <vector>

namespace treadle::cpu {

// simd/set.cpp defines one of these each time it is compiled.
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

std::span<const Kernels* const> available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> sets;
#if defined(TREADLE_X86_SETS)
    __builtin_cpu_init();
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (has_avx2 && has_avx512) sets.push_back(&avx512::kKernels);
    if (has_avx2) sets.push_back(&avx2::kKernels);
#endif
    sets.push_back(&portable::kKernels);
    return sets;
  }();
  return available;
}

}  // namespace treadle::cpu
