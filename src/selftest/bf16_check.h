// The GEMMs on a processor's bf16 units beside those in fp32, and the choice of a set for the CPU.
#pragma once

#include "selftest/kernel_check.h"

namespace treadle {

// The operands are bf16 already, so only the order of the sums may differ. "invariance" is whether
// a row gets the same bits in any batch.
std::vector<KernelCheck> check_bf16_gemms(const cpu::Kernels& set, uint64_t seed = 0);

// The name for Backend::named that `kernels` means with such matrices. "auto" is the variable
// TREADLE_KERNELS if that is set, else the fastest set. One that multiplies in bf16 is checked at
// its first use, and gives way to the next, with a warning, if it is wrong.
std::string cpu_kernel_set(std::string_view kernels, DType matrices);

}  // namespace treadle
