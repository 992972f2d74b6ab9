#include "backends/cpu/kernels/kernels.h"

#include <vector>

#include "backends/cpu/kernels/bf16_gemms.h"

#if defined(TREADLE_X86_SETS)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace treadle::cpu {

// simd/set.cpp defines one of these each time it is compiled.
namespace amx {
extern const Kernels kGemms;
}
namespace avx512_bf16 {
extern const Kernels kGemms;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

namespace {

#if defined(TREADLE_X86_SETS)
// Linux lets a process use AMX once it has asked.
bool is_granted_amx() {
  constexpr unsigned kBf16AndTile = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndTile) == kBf16AndTile &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

void add_x86_sets(std::vector<const Kernels*>& sets) {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    static const Kernels kInTiles = with_bf16_gemms<avx512::kKernels, amx::kGemms>();
    static const Kernels kInVectors = with_bf16_gemms<avx512::kKernels, avx512_bf16::kGemms>();
    const bool has_bf16 = __builtin_cpu_supports("avx512bf16");
    if (has_bf16 && is_granted_amx()) sets.push_back(&kInTiles);
    if (has_bf16) sets.push_back(&kInVectors);
    sets.push_back(&avx512::kKernels);
  }
  sets.push_back(&avx2::kKernels);
}
#endif

}  // namespace

std::span<const Kernels* const> available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> sets;
#if defined(TREADLE_X86_SETS)
    add_x86_sets(sets);
#endif
    sets.push_back(&portable::kKernels);
    return sets;
  }();
  return available;
}

}  // namespace treadle::cpu
