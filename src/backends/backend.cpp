#include "backends/backend.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "backends/cuda_ops.h"

namespace treadle {

const KeyTable& KernelCall::key_table(int64_t window) const {
  return cache.get<KeyTable>(
      [&] { return KeyTable::of(trim_to_window(layout, window), device()); });
}

void KernelCall::fall_back() const { backend.fallback(base_op.name())(*this); }

const Tensor& KernelCall::output(size_t index) const {
  OutputSlot& slot = out[index];
  if (!slot.tensor.defined()) slot.tensor = arena.allocate(slot.shape, slot.dtype);
  return slot.tensor;
}

const Tensor& KernelCall::accumulator(size_t index) const {
  OutputSlot& slot = out[index];
  if (!slot.tensor.defined()) slot.tensor = slot.sink.defined() ? slot.sink : output(index).zero_();
  return slot.tensor;
}

const Tensor& KernelCall::output_from(size_t index, size_t input) const {
  const Tensor& x = in[input];
  if (x.use_count() > 1 || x.storage().use_count() > 1) return output(index).copy_(x);
  return out[index].tensor = x;
}

void KernelCall::set(size_t index, const Tensor& tensor) const {
  OutputSlot& slot = out[index];
  if (tensor.numel() != element_count(slot.shape)) {
    throw GraphError("{}: output {} is {}, not {}", base_op.name(), index,
                     to_string(tensor.sizes().vec()), to_string(slot.shape));
  }
  slot.tensor = tensor.to(slot.dtype).contiguous().view(slot.shape);
}

Backend::Backend(const cpu::Kernels* cpu) : cpu_(cpu), name_(cpu ? cpu->name : "reference") {
  add_reference_layer_kernels(kernels_);
  add_reference_head_kernels(kernels_);
  add_reference_loss_kernels(kernels_);
  add_reference_expert_kernels(kernels_);
  add_reference_latent_kernels(kernels_);
  add_reference_share_kernels(kernels_);
  add_reference_recurrent_kernels(kernels_);
  add_reference_fused_kernels(kernels_);
  add_reference_packed_kernels(kernels_);
  add_replace_rows_kernels(kernels_);
  if (!cpu_) return;
  add_tuned_expert_kernels(kernels_);
  add_tuned_latent_kernels(kernels_);
  add_tuned_layer_kernels(kernels_);
  add_tuned_recurrent_kernels(kernels_);
  add_tuned_head_kernels(kernels_);
  add_tuned_packed_kernels(kernels_);
}

Backend Backend::for_device(Device device, std::string_view name, const Rejected& rejected) {
  if (std::ranges::count(kDeviceSets, name) == 0) {
    throw InputError(
        "kernels={} is not a kernel set for {}; use one of cuda, cudnn, aten, reference", name,
        device.str());
  }
  Backend backend(nullptr);
  backend.name_ = name;
  backend.device_ = device;
  const auto lay_on = [&](const char* set, std::initializer_list<void (*)(KernelTable&)> parts) {
    KernelTable own;
    for (const auto add : parts) add(own);
    for (const auto& [op, kernel] : own) {
      if (!rejected.contains({set, std::string(op)})) backend.kernels_[op] = kernel;
    }
  };
  widen_reference_kernels(backend.kernels_);
  if (name != "reference") {
    lay_on("aten", {add_aten_attention_kernels, add_aten_expert_kernels, add_aten_head_kernels,
                    add_aten_latent_kernels, add_aten_layer_kernels, add_aten_recurrent_kernels});
  }
  if (name == "cudnn" || name == "cuda") lay_on("cudnn", {add_cudnn_kernels});
  backend.fallbacks_ = backend.kernels_;
  if (name == "cuda") {
    require_cuda_kernels(device);
    lay_on("cuda", {add_cuda_kernels});
    backend.cuda_adamw_ = !rejected.contains({"cuda", "adamw"});
  }
  return backend;
}

std::string_view Backend::asked_for(std::string_view name) {
  const char* const chosen = std::getenv("TREADLE_KERNELS");
  return name == "auto" && chosen && *chosen ? chosen : name;
}

const Backend& Backend::named(std::string_view name) {
  static const std::vector<Backend> backends = [] {
    std::vector<Backend> all;
    for (const cpu::Kernels* set : cpu::available_kernels()) all.push_back(Backend(set));
    all.push_back(Backend(nullptr));
    return all;
  }();

  const char* const setting = asked_for(name) == name ? "kernels" : "TREADLE_KERNELS";
  name = asked_for(name);
  std::string known;
  for (const Backend& backend : backends) {
    if (name == "auto" ? !backend.multiplies_in_bf16() : backend.name() == name) return backend;
    known += (known.empty() ? "" : ", ") + std::string(backend.name());
  }
  throw InputError("{}={} is not a kernel set that this machine can run; use one of {}", setting,
                   name, known);
}

std::vector<std::string> Backend::tuned_names(DType matrices) {
  std::vector<std::string> names;
  for (const cpu::Kernels* set : cpu::available_kernels()) {
    if (matrices == DType::bf16 || !set->multiplies_in_bf16) names.emplace_back(set->name);
  }
  return names;
}

Kernel Backend::find(std::string_view op) const {
  const auto found = kernels_.find(op);
  if (found == kernels_.end()) throw GraphError("no kernel is registered for {}", op);
  return found->second;
}

bool Backend::is_invariant(const Graph& graph) const {
  return std::ranges::all_of(graph.nodes(), [&](const Node& node) {
    const auto found = kernels_.find(node.op->name());
    return found == kernels_.end() || found->second.is_invariant;
  });
}

Kernel Backend::fallback(std::string_view op) const {
  return is_for_devices() ? fallbacks_.at(op) : find(op);
}

double Backend::sum_of_squares(std::span<const Tensor> tensors) const {
  if (cpu_) {
    double total = 0;
    for (const Tensor& x : tensors) total += cpu_->sum_of_squares(x.data_ptr<float>(), x.numel());
    return total;
  }
  const Tensor total = at::zeros({1}, at::device(device_).dtype(at::kDouble));
  for (const Tensor& x : tensors) {
    if (cuda_adamw_) {
      cuda_add_squares(x, total);
    } else {
      total.add_((is_for_devices() ? x : x.to(at::kDouble)).square().sum(at::kDouble));
    }
  }
  return to_host(total).item<double>();
}

void Backend::adamw(const cpu::AdamWStep& step, const Tensor& master, const Tensor& weight,
                    const Tensor& grad, const Tensor& exp_avg, const Tensor& exp_avg_sq) const {
  const bool rounded = !weight.is_same(master);
  if (cpu_) {
    cpu_->adamw(step, master.numel(), master.data_ptr<float>(), grad.data_ptr<float>(),
                exp_avg.data_ptr<float>(), exp_avg_sq.data_ptr<float>(),
                rounded ? static_cast<uint16_t*>(weight.data_ptr()) : nullptr);
    return;
  }
  if (cuda_adamw_) return cuda_adamw(step, master, weight, grad, exp_avg, exp_avg_sq);
  grad.mul_(step.grad_scale);
  exp_avg.lerp_(grad, 1 - step.beta1);
  exp_avg_sq.mul_(step.beta2).addcmul_(grad, grad, 1 - step.beta2);
  const Tensor root = exp_avg_sq.sqrt() / std::sqrt(1 - std::pow(step.beta2, step.step));
  master.mul_(1 - step.lr * step.weight_decay);
  master.addcdiv_(exp_avg, root + step.eps, -step.lr / (1 - std::pow(step.beta1, step.step)));
  if (rounded) weight.copy_(master);
  grad.zero_();
}

}  // namespace treadle
