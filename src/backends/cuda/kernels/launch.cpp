// The only calls into the CUDA runtime.
#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "backends/cuda/kernels/grid.h"

namespace treadle::cuda::gpu {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("cannot launch a CUDA kernel: ") +
                           cudaGetErrorString(status));
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

}  // namespace

const Limits& limits_of(int device) {
  static const std::vector<Limits> all = [] {
    int count = 0;
    check(cudaGetDeviceCount(&count));
    std::vector<Limits> found(count);
    for (int i = 0; i < count; ++i) {
      found[i] = {attribute(cudaDevAttrMultiProcessorCount, i),
                  attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, i)};
    }
    return found;
  }();
  return all.at(device);
}

void launch_untyped(Queue& queue, const Grid& grid, const void* kernel, void** arguments) {
  constexpr int64_t kDefaultSharedBytes = int64_t{48} * 1024;
  if (grid.x == 0 || grid.y == 0) return;
  check(cudaSetDevice(queue.device));  // torch may not have bound this thread to it yet.
  if (grid.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(queue.limits.shared_bytes)));
  }
  check(cudaLaunchKernel(kernel, dim3(grid.x, grid.y), dim3(grid.threads), arguments,
                         grid.shared_bytes, static_cast<cudaStream_t>(queue.stream)));
}

}  // namespace treadle::cuda::gpu
