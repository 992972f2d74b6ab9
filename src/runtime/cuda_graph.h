// Records the work that a function gives a device, to give it again without the function: on a GPU,
// as a CUDA graph.
#pragma once

#include <functional>
#include <memory>

#include "backends/device.h"

namespace treadle {

// A recorder's recordings share their scratch memory, so each may overwrite what another has made.
// They must not outlive it.
class CudaGraphRecorder {
 public:
  using Work = std::function<void()>;
  using Maker = std::unique_ptr<CudaGraphRecorder> (*)(Device);

  // Null if the device has none, or the variable TREADLE_CUDA_GRAPHS is 0.
  static std::unique_ptr<CudaGraphRecorder> make(Device device);
  static void set_maker(c10::DeviceType type, Maker maker);
  // Whether this build can record on a GPU, which takes CUDA's headers.
  static bool has_cuda_graphs();

  virtual ~CudaGraphRecorder() = default;

  // Runs `rehearsal`, in which libraries set themselves up, and then records `work`, whose results
  // mean nothing until the returned function is called.
  virtual Work record(const Work& rehearsal, const Work& work) = 0;
};

}  // namespace treadle
