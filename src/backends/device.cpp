#include "backends/device.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/sysinfo.h>

#include <iostream>
#include <mutex>

namespace treadle {
namespace {

thread_local int refusals = 0;

void allow_transfer() {
  if (refusals > 0) throw NoTransfers::Refused();
}

int count_devices(c10::DeviceType type) {
  return c10::impl::hasDeviceGuardImpl(type) ? c10::impl::VirtualGuardImpl(type).deviceCount() : 0;
}

}  // namespace

Device find_device(const std::string& name) {
  if (name == "auto") return find_device(count_devices(at::kCUDA) > 0 ? "cuda" : "cpu");
  std::optional<Device> device;
  try {
    device = Device(name);
  } catch (const c10::Error&) {
    device.reset();
  }
  // torch keeps one type for devices from outside it, such as the tests' stand-in for a GPU.
  if (!device || !(device->is_cpu() || device->is_cuda() || device->is_privateuseone())) {
    throw InputError("device={} is not one of auto, cpu, cuda, cuda:N", name);
  }
  if (device->is_cpu()) return at::kCPU;
  const int count = count_devices(device->type());
  if (count == 0 || device->index() >= count) {
    throw InputError("device={}, but torch finds {} GPUs on this machine", name, count);
  }
  return device->has_index() ? *device : c10::impl::VirtualGuardImpl(device->type()).getDevice();
}

void copy_to_device(const Tensor& to, const Tensor& x) {
  if (!to.is_cpu()) allow_transfer();
  if (x.numel() == 0) return;
  // From pageable memory CUDA may wait for the stream. torch keeps pinned memory until it is read.
  const Tensor from =
      to.is_cuda() ? at::empty(x.sizes(), x.options().pinned_memory(true)).copy_(x) : x;
  to.copy_(from, /*non_blocking=*/true);
}

Tensor to_device(const Tensor& x, Device device) {
  if (x.device() == device) return x;
  Tensor there = at::empty(x.sizes(), x.options().device(device));
  copy_to_device(there, x);
  return there;
}

Tensor device_constant(const std::vector<float>& values, Device device) {
  if (device.is_cpu()) return to_tensor(values);
  static std::mutex mutex;
  // Never freed: at exit the device may be gone first.
  static auto& constants = *new std::map<std::pair<std::string, std::vector<float>>, Tensor>;
  const std::lock_guard lock(mutex);
  Tensor& constant = constants[{device.str(), values}];
  if (!constant.defined()) {
    allow_transfer();
    constant = to_tensor(values).to(device);  // It waits, so that any stream may read it.
  }
  return constant;
}

Tensor to_host(const Tensor& x) {
  if (x.is_cpu()) return x;
  allow_transfer();
  return x.cpu();
}

TensorMap on_host(TensorMap tensors) {
  // Only a copy into pinned memory does not wait, and torch never gives such memory back.
  constexpr size_t kMostPinned = size_t{1} << 20;
  std::optional<Device> awaited;
  for (auto& [name, tensor] : tensors) {
    if (tensor.is_cpu()) continue;
    allow_transfer();
    awaited = tensor.device();
    const bool is_pinned = tensor.is_cuda() && tensor.nbytes() <= kMostPinned;
    tensor = at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(is_pinned))
                 .copy_(tensor, /*non_blocking=*/is_pinned);
  }
  if (awaited) wait_for_device(*awaited);
  return tensors;
}

void wait_for_device(Device device) {
  if (device.is_cpu()) return;
  allow_transfer();
  c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

NoTransfers::NoTransfers() { ++refusals; }
NoTransfers::~NoTransfers() { --refusals; }

double total_memory(Device device) {
  if (device.is_cuda()) {
    (void)at::empty({1}, device);  // torch sets up its allocator at first use.
    return static_cast<double>(at::accelerator::getMemoryInfo(device.index()).second);
  }
  struct sysinfo machine {};
  if (sysinfo(&machine) != 0) return 0;
  return static_cast<double>(machine.totalram + machine.totalswap) * machine.mem_unit;
}

double peak_memory(Device device) {
  if (!device.is_cuda()) return 0;
  return static_cast<double>(
      at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak);
}

void require_memory(double bytes, std::string_view what, Device device) {
  constexpr double kGiB = 1 << 30;
  if (const double total = total_memory(device); total > 0 && bytes > total) {
    throw InputError("{} would take {:.1f} GiB, and {} has {:.1f} GiB", what, bytes / kGiB,
                     device.is_cpu() ? "this machine" : device.str(), total / kGiB);
  }
}

std::string first_line(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

void warn(std::string_view text) { std::cerr << "warning: " + std::string(text) + "\n"; }

}  // namespace treadle
