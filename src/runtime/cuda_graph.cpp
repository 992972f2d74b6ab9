#include "runtime/cuda_graph.h"

#include <cstdlib>
#include <mutex>

#ifdef TREADLE_TORCH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/StreamGuard.h>
#endif

namespace treadle {
namespace {

#ifdef TREADLE_TORCH_CUDA
class TorchRecorder final : public CudaGraphRecorder {
 public:
  explicit TorchRecorder(Device device) : device_(device) {}
  ~TorchRecorder() override {
    // Otherwise the pool's memory stays reserved until an allocation fails.
    try {
      c10::cuda::CUDACachingAllocator::emptyCache(pool_);
    } catch (const c10::Error& error) {
      warn(error.what_without_backtrace());
    }
  }

  Work record(const Work& rehearsal, const Work& work) override {
    // The default stream cannot be captured. Each other one gets a cuBLAS workspace, so there is
    // one for each GPU, from a pool that NCCL's streams do not come from.
    static std::mutex mutex;
    static std::map<int, c10::cuda::CUDAStream> streams;
    const std::lock_guard lock(mutex);
    const c10::cuda::CUDAStream stream =
        streams
            .try_emplace(device_.index(),
                         c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device_.index()))
            .first->second;

    wait_for_device(device_);
    // The guard in c10::cuda would need CUDA's runtime linked.
    const c10::StreamGuard guard(stream.unwrap());
    rehearsal();
    wait_for_device(device_);
    const auto graph = std::make_shared<at::cuda::CUDAGraph>();
    // Other threads, such as NCCL's watchdog, go on calling CUDA.
    graph->capture_begin(pool_, cudaStreamCaptureModeThreadLocal);
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    try {
      graph->capture_end();
    } catch (const c10::Error&) {
      if (!failure) failure = std::current_exception();  // Else the first error is the cause.
      leave_pool();
    }
    if (failure) std::rethrow_exception(failure);
    return [graph] { graph->replay(); };
  }

 private:
  // After a capture that CUDA has refused, some versions of torch go on as if it were under way,
  // and never return memory to the device again. The others throw here.
  void leave_pool() const {
    try {
      c10::cuda::CUDACachingAllocator::endAllocateToPool(device_.index(), pool_);
      c10::cuda::CUDACachingAllocator::releasePool(device_.index(), pool_);
    } catch (const c10::Error&) {
      return;
    }
  }

  Device device_;
  c10::MempoolId_t pool_ = at::cuda::graph_pool_handle();
};
#endif

std::map<c10::DeviceType, CudaGraphRecorder::Maker>& makers() {
  static std::map<c10::DeviceType, CudaGraphRecorder::Maker> all = {
#ifdef TREADLE_TORCH_CUDA
      {at::kCUDA,
       [](Device device) -> std::unique_ptr<CudaGraphRecorder> {
         return std::make_unique<TorchRecorder>(device);
       }},
#endif
  };
  return all;
}

}  // namespace

std::unique_ptr<CudaGraphRecorder> CudaGraphRecorder::make(Device device) {
  const char* const wish = std::getenv("TREADLE_CUDA_GRAPHS");
  if (wish && std::string_view(wish) == "0") return nullptr;
  const auto found = makers().find(device.type());
  return found == makers().end() ? nullptr : found->second(device);
}

void CudaGraphRecorder::set_maker(c10::DeviceType type, Maker maker) { makers()[type] = maker; }

bool CudaGraphRecorder::has_cuda_graphs() { return makers().contains(at::kCUDA); }

}  // namespace treadle
