// What a kind of GPU can run.
#pragma once

#include <optional>

#include "backends/device.h"

namespace treadle {

struct GpuModel {
  std::string name;
  int capability = 0;  // 90 for sm_90.

  // None for another device, or if the build did not find CUDA's headers.
  static std::optional<GpuModel> of(Device device);

  // With them come flash attention and our own kernels.
  bool has_bf16_products() const { return capability >= 80; }
  // Whether ATen's grouped product is one kernel, which leaves its offsets on the device.
  bool has_grouped_products() const { return capability / 10 == 9 || capability / 10 == 10; }
  bool has_cudnn_attention() const { return has_grouped_products(); }

  std::string str() const { return fmt::format("{} (sm_{})", name, capability); }
  // Throws InputError, naming the card, unless it can run this set of Backend::for_device.
  void require(std::string_view kernels, DType activations) const;
};

}  // namespace treadle
