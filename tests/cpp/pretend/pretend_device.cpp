#include "pretend_device.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <map>

#include "cuda_only_ops.h"

namespace pretend {
namespace {

using at::Tensor;
using c10::Device;
using Clock = std::chrono::steady_clock;

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr uintptr_t kNowhere = uintptr_t{1}
                               << 62;  // Flipped in an address, which no page then has.

// A thread stands for a rank.
thread_local c10::DeviceIndex current = 0;
thread_local int64_t stalls = 0, launches = 0;
thread_local bool is_busy = false;
thread_local std::vector<std::function<void()>>* recording = nullptr;
std::string broken_op;
bool broken_op_throws = false, broken_op_faults = false, has_faulted = false;

void wait() {
  TORCH_CHECK(!recording, "the host waits for the device while work is recorded");
  stalls += std::exchange(is_busy, false);
}

c10::DataPtr same_memory(const c10::Storage& storage, Device device) {
  const auto address = reinterpret_cast<uintptr_t>(storage.data());
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(address ? address ^ kNowhere : 0), new c10::Storage(storage),
          [](void* owner) { delete static_cast<c10::Storage*>(owner); }, device};
}

c10::Storage same_storage(const c10::Storage& storage, Device device) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), same_memory(storage, device),
          device.is_cpu() ? c10::GetCPUAllocator() : nullptr, /*resizable=*/device.is_cpu()};
}

void shape_like(const Tensor& x, const Tensor& like) {
  x.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                 like.storage_offset());
}

Tensor tensor_on(c10::Storage storage, const Tensor& like) {
  const c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU
                                                           : c10::DispatchKey::PrivateUse1);
  Tensor x = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  shape_like(x, like);
  return x;
}

template <typename Change>
c10::IValue with_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors(list.get(i), change));
  return list;
}

// One op's tensors, as the CPU's kernels see them and back.
class Translation {
 public:
  Translation(std::string op, bool may_mix) : op_(std::move(op)), may_mix_(may_mix) {}

  c10::IValue to_host(const c10::IValue& value) {
    if (value.isDevice() && value.toDevice().type() == kType) {
      meet(value.toDevice().has_index() ? value.toDevice() : Device(kType, current));
      return Device(at::kCPU);
    }
    return with_tensors(value, [&](const Tensor& x) {
      if (x.is_cpu()) {
        TORCH_CHECK(may_mix_ || x.dim() == 0, op_, " has tensors on the host and on the device");
        return x;
      }
      meet(x.device());
      const auto known = std::ranges::find_if(
          pairs_, [&](const auto& pair) { return pair.first.storage().is_alias_of(x.storage()); });
      const c10::Storage storage =
          known == pairs_.end() ? same_storage(x.storage(), at::kCPU) : known->second.storage();
      return pairs_.emplace_back(x, tensor_on(storage, x)).second;
    });
  }

  // An op may resize what it writes to.
  void follow_changes() const {
    for (const auto& [there, here] : pairs_) {
      if (here.storage().nbytes() != there.storage().nbytes()) {
        there.storage().set_data_ptr_noswap(same_memory(here.storage(), *device_));
        there.storage().set_nbytes(here.storage().nbytes());
      }
      if (here.sizes() != there.sizes() || here.strides() != there.strides())
        shape_like(there, here);
    }
  }

  c10::IValue to_device(const c10::IValue& value) const {
    return with_tensors(value, [&](const Tensor& x) {
      for (const auto& [there, here] : pairs_) {
        if (here.is_same(x)) return there;
      }
      for (const auto& [there, here] : pairs_) {
        if (here.storage().is_alias_of(x.storage())) return tensor_on(there.storage(), x);
      }
      return tensor_on(same_storage(x.storage(), *device_), x);
    });
  }

 private:
  void meet(Device device) {
    TORCH_CHECK(!device_ || device_ == device, op_, " has tensors on two devices");
    device_ = device;
  }

  std::string op_;
  bool may_mix_;
  std::optional<Device> device_;
  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

// Keeps the op for replays, which leave its results where these lie.
void launch(const std::function<Values()>& run, const Values& results) {
  ++launches;
  is_busy = true;
  if (!recording) return;
  recording->emplace_back([=] {
    const Values again = run();
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].isTensor() && !results[i].toTensor().is_same(again[i].toTensor()))
        results[i].toTensor().copy_(again[i].toTensor());
    }
  });
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  Translation translation("copy", /*may_mix=*/true);
  const Tensor source = translation.to_host(from).toTensor();
  const Tensor target = translation.to_host(to).toTensor();
  const auto run = [=]() -> Values { return {target.copy_(source)}; };
  TORCH_CHECK(!recording || !from.is_cpu(), "recorded work reads the host's memory");
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) {
    wait();
    run();
  } else {
    launch(run, run());
  }
  return to;
}

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  const std::string name = c10::toString(op.operator_name());
  has_faulted |= name == broken_op && broken_op_faults;
  TORCH_CHECK(!has_faulted, "an illegal memory access was encountered");
  TORCH_CHECK(name != broken_op || !broken_op_throws, name, " is broken");
  Translation translation(name, /*may_mix=*/false);
  Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  for (c10::IValue& argument : arguments) argument = translation.to_host(argument);
  const auto run = [op, arguments, stand_in = find_stand_in(name)] {
    if (stand_in) return stand_in(arguments);
    Values own = arguments;
    op.callBoxed(&own);
    return own;
  };
  const Values results = run();
  if (name == broken_op) results[0].toTensor().mul_(2);

  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  const bool is_view = (alias && !alias->isWrite()) || name == "aten::resize_";
  if (name.starts_with("aten::empty")) {
    const c10::Storage& fresh = results[0].toTensor().storage();
    if (fresh.nbytes() > 0) std::memset(fresh.mutable_data(), 0xff, fresh.nbytes());
  } else if (!is_view) {
    launch(run, results);
  }
  if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) wait();
  translation.follow_changes();
  for (const c10::IValue& result : results) stack->push_back(translation.to_device(result));
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return {kType, current}; }
  void setDevice(Device device) const override { current = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current, device.index())};
  }

  c10::Stream getStream(Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void synchronizeStream(const c10::Stream&) const override { wait(); }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    destroyEvent(std::exchange(*event, new Clock::time_point(Clock::now())), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  bool queryEvent(void*) const override { return true; }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Clock::time_point*>(second) -
                                                     *static_cast<Clock::time_point*>(first))
        .count();
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

torch::CppFunction on_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(on_host()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_copy_from", &copy_from);
  m.impl("_grouped_mm", on_host());  // Its generic form reads the offsets on the host.
}

// c10d has kernels of its own for the device, which would look for a backend.
TORCH_LIBRARY_IMPL(c10d, AutogradPrivateUse1, m) {
  for (const char* op : {"allreduce_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_",
                         "alltoall_base_", "send", "recv_"}) {
    m.impl(op, on_host());
  }
}

}  // namespace

std::function<void()> record(const std::function<void()>& work) {
  std::vector<std::function<void()>> ops;
  recording = &ops;
  try {
    work();
  } catch (...) {
    recording = nullptr;
    throw;
  }
  recording = nullptr;
  return [ops] {
    launch({}, {});
    for (const std::function<void()>& op : ops) op();
  };
}

}  // namespace pretend

int64_t pretend_take_stalls() { return std::exchange(pretend::stalls, 0); }
int64_t pretend_take_launches() { return std::exchange(pretend::launches, 0); }
void pretend_break(const char* op, bool throws) {
  pretend::broken_op = op ? op : "";
  pretend::broken_op_throws = throws;
  pretend::broken_op_faults = pretend::has_faulted = false;
}
void pretend_fault_at(const char* op) {
  pretend_break(op, /*throws=*/true);
  pretend::broken_op_faults = true;
}
