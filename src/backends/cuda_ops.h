// The CUDA kernels of backends/cuda/kernels/, as ops.
//
// Each takes the device from its tensors, runs on the current stream, never waits for the device
// and can be captured in a CUDA graph. A launch that fails throws std::runtime_error.
#pragma once

#include "backends/backend.h"

namespace treadle {

namespace cuda {
struct Kernels;
}

// Whether nvcc compiled them into this build.
bool cuda_kernels_built();
// Throws InputError unless they can run there.
void require_cuda_kernels(Device device);

// For tests: these serve CPU tensors from now on.
void lend_host_kernels(const cuda::Kernels* kernels);

// Replaces entries of `table`. A call whose shapes or types a kernel cannot take goes to the
// backend's fallback.
void add_cuda_kernels(KernelTable& table);

// Adds the sum of the squares of the fp32 `x` to `total`, one fp64 element on the same device.
void cuda_add_squares(const Tensor& x, const Tensor& total);

// As Backend::adamw.
void cuda_adamw(const cpu::AdamWStep& step, const Tensor& master, const Tensor& weight,
                const Tensor& grad, const Tensor& exp_avg, const Tensor& exp_avg_sq);

}  // namespace treadle
