#include "backends/cuda_ops.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "backends/cuda/launcher.h"

namespace treadle {
namespace {

const cuda::Kernels* host_kernels = nullptr;

const cuda::Kernels* gpu_kernels() {
#ifdef TREADLE_HAS_CUDA
  return &cuda::gpu::kernels();
#else
  return nullptr;
#endif
}

const cuda::Kernels& kernels_for(Device device) {
  require_cuda_kernels(device);
  return *(device.is_cuda() ? gpu_kernels() : host_kernels);
}

}  // namespace

namespace cuda_ops {

Launcher::Launcher(Arena& arena) : kernels(kernels_for(arena.device())), arena_(arena) {
  if (!arena.device().is_cuda()) return;
  const c10::Stream current = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(arena.device());
  stream = current.native_handle();
  device = static_cast<unsigned char>(current.device_index());
#ifdef TREADLE_HAS_CUDA
  limits = cuda::gpu::limits_of(device);
#endif
}

void* Launcher::scratch(int64_t bytes) {
  return scratch_.emplace_back(arena_.allocate({bytes}, at::kByte)).data_ptr();
}

void attempt_or_fall_back(const KernelCall& c, Attempt attempt) {
  const auto is_double = [](const OutputSlot& slot) { return slot.dtype == at::kDouble; };
  Launcher launcher(c.arena);
  if (c.in[0].scalar_type() == at::kDouble || std::ranges::any_of(c.out, is_double) ||
      !attempt(c, launcher)) {
    c.fall_back();
  }
}

cuda::Out out(const Tensor& x) {
  const bool is_bf16 = x.scalar_type() == at::kBFloat16;
  if (!is_bf16 && x.scalar_type() != at::kFloat) {
    throw GraphError("the CUDA kernels do not take {}", c10::toString(x.scalar_type()));
  }
  return {x.data_ptr(), is_bf16};
}

cuda::In in(const Tensor& x) {
  const cuda::Out array = out(x);
  return {array.data, array.is_bf16};
}

}  // namespace cuda_ops

bool cuda_kernels_built() { return gpu_kernels() != nullptr; }

void require_cuda_kernels(Device device) {
  if (device.is_cuda() && !cuda_kernels_built()) {
    throw InputError("kernels=cuda needs a build with nvcc, and this one had none; use aten");
  }
  if (!device.is_cuda() && !(device.is_cpu() && host_kernels)) {
    throw InputError("kernels=cuda needs a GPU, and the device is {}", device.str());
  }
}

void lend_host_kernels(const cuda::Kernels* kernels) { host_kernels = kernels; }

void add_cuda_kernels(KernelTable& table) {
  cuda_ops::add_layer_kernels(table);
  cuda_ops::add_head_kernels(table);
  cuda_ops::add_attention_kernels(table);
  cuda_ops::add_expert_kernels(table);
}

void cuda_add_squares(const Tensor& x, const Tensor& total) {
  const std::shared_ptr<Arena> arena = Arena::shared(x.device());
  cuda_ops::Launcher l(*arena);
  l.kernels.add_squares(l, cuda_ops::floats(x), x.numel(), total.data_ptr<double>());
}

void cuda_adamw(const cpu::AdamWStep& step, const Tensor& master, const Tensor& weight,
                const Tensor& grad, const Tensor& exp_avg, const Tensor& exp_avg_sq) {
  using cuda_ops::floats;
  const std::shared_ptr<Arena> arena = Arena::shared(master.device());
  cuda_ops::Launcher l(*arena);
  l.kernels.adamw(
      l, {step.lr, step.beta1, step.beta2, step.eps, step.weight_decay, step.grad_scale, step.step,
          master.numel(), floats(master), floats(grad), floats(exp_avg), floats(exp_avg_sq),
          weight.is_same(master) ? cuda::Out() : cuda_ops::out(weight)});
}

}  // namespace treadle
