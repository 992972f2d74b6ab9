// Kernels beside their references, and the choice of those that may be used.
#pragma once

#include "backends/backend.h"

namespace treadle {

struct KernelCheck {
  std::string kernels;
  std::string op;
  // The largest difference over the largest magnitude, which in fp32 counts as at least 1. Unequal
  // integers and a kernel that throws make it infinite.
  double error = 0;
  double tolerance = 2e-5;
  std::string failure;  // What it threw.

  bool passed() const { return error <= tolerance; }
};

// Runs each op that has a tuned kernel, forward and backward, beside its ATen reference, in every
// kernel set that this machine's CPU can run.
std::vector<KernelCheck> check_kernels(uint64_t seed = 0);

struct DeviceChecks {
  std::vector<KernelCheck> checks;
  Backend::Rejected rejected;
};

// The same for a set of Backend::for_device and those below it, against the reference on the CPU.
// Throws InputError if the device cannot run the set at all, or at the first kernel that makes it
// fault, since all later ones would fail too.
DeviceChecks check_device_kernels(Device device, std::string_view kernels, DType activations,
                                  uint64_t seed = 0);

// The set of Backend::for_device that `kernels` means there, or none for one of Backend::named.
// "auto" is the variable TREADLE_KERNELS if that is set, else the fastest.
std::optional<std::string> device_kernel_set(std::string_view kernels, Device device);

// The first use of a set on a GPU checks it. A kernel that disagrees with its reference gives way
// to the set below, with a warning.
const Backend& choose_backend(std::string_view kernels, Device device, DType activations);

}  // namespace treadle
