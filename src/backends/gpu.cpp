#include "backends/gpu.h"

#ifdef TREADLE_TORCH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#endif

namespace treadle {

std::optional<GpuModel> GpuModel::of([[maybe_unused]] Device device) {
#ifdef TREADLE_TORCH_CUDA
  if (device.is_cuda()) {
    const cudaDeviceProp& properties = *at::cuda::getDeviceProperties(device.index());
    return GpuModel{properties.name, 10 * properties.major + properties.minor};
  }
#endif
  return std::nullopt;
}

void GpuModel::require(std::string_view kernels, DType activations) const {
  if (has_bf16_products()) return;
  if (activations == DType::bf16) {
    throw InputError("{} cannot compute in bfloat16, which takes sm_80; set model.dtype=float32",
                     str());
  }
  if (kernels == "cuda") {
    throw InputError("kernels=cuda takes sm_80 or later, and the GPU is {}; use aten", str());
  }
}

}  // namespace treadle
