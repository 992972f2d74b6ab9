#include "selftest/kernel_check.h"

#include <ATen/Context.h>

#include <cmath>

#include "backends/cuda_ops.h"
#include "backends/gpu.h"
#include "selftest/bf16_check.h"
#include "selftest/op_samples.h"

namespace treadle {
namespace {

// A few roundings, each of up to 2^-8.
constexpr double kBf16Tolerance = 2e-2;
// A GPU's exponentials and sums are a little coarser than the CPU's.
constexpr double kDeviceTolerance = 1e-4;

double relative_error(const TensorMap& actual, const TensorMap& expected, double least = 1) {
  double worst = 0;
  for (const auto& [name, tensor] : expected) {
    if (tensor.numel() == 0) continue;
    if (!tensor.is_floating_point() && !tensor.equal(actual.at(name))) return INFINITY;
    const Tensor want = tensor.to(at::kDouble);
    const double error = (actual.at(name).to(at::kDouble) - want).abs().max().item<double>() /
                         std::max(least, want.abs().max().item<double>());
    worst = std::max(worst, std::isnan(error) ? INFINITY : error);
  }
  return worst;
}

TensorMap run_adamw(const Backend& backend) {
  const auto there = [&](const Tensor& x) { return to_device(x, backend.device()); };
  const Tensor ramp = at::arange(1003, at::kFloat);
  const Tensor master = there(ramp.sin()), weight = master.to(at::kBFloat16), grad = master * 0;
  const Tensor exp_avg = master * 0, exp_avg_sq = master * 0;
  double squares = 0;
  for (int64_t step = 1; step <= 3; ++step) {
    grad.add_(there((ramp * step).cos()));
    squares += backend.sum_of_squares({&grad, 1});
    backend.adamw({1e-2, 0.9, 0.99, 1e-8, 0.1, 0.5, step}, master, weight, grad, exp_avg,
                  exp_avg_sq);
  }
  return on_host({{"master", master},
                  {"rounding", weight - master.to(at::kBFloat16)},
                  {"grad", grad},
                  {"exp_avg", exp_avg},
                  {"exp_avg_sq", exp_avg_sq},
                  {"squares", at::full({1}, squares)}});
}

// Why the device does no work at all, if that is so. After a fault it does none until the process
// ends.
std::optional<std::string> device_failure(Device device) {
  try {
    to_host(at::full({1}, 1, device));
    return std::nullopt;
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    return first_line(error);
  }
}

class DeviceChecker {
 public:
  DeviceChecker(Device device, DType activations, uint64_t seed)
      : device_(device),
        is_narrow_(activations == DType::bf16),
        samples_(device_op_samples(activations, seed)),
        expected_(samples_.size()) {}

  void check_set(const std::string& set, const std::string& below) {
    const Backend backend = Backend::for_device(device_, set, result.rejected);
    const Backend lower = Backend::for_device(device_, below, result.rejected);
    std::map<std::string, KernelCheck> checks;
    std::map<std::string, std::set<std::string>> involved;
    const auto measure = [&](const std::string& op, double tolerance, const auto& error) {
      KernelCheck& check = checks.try_emplace(op, set, op, 0, tolerance).first->second;
      attempt(check, error, below);
    };
    for (size_t i = 0; i < samples_.size(); ++i) {
      const OpSample& sample = samples_[i];
      for (const std::string& op : sample.op_names()) {
        if (backend.find(op) != lower.find(op)) involved[sample.label].insert(op);
      }
      if (!involved.contains(sample.label)) continue;
      if (expected_[i].empty()) expected_[i] = sample.run(reference_);
      measure(sample.label, is_narrow_ ? kBf16Tolerance : kDeviceTolerance, [&] {
        return relative_error(sample.run(backend), expected_[i], is_narrow_ ? 1e-6 : 1);
      });
    }
    if (backend.has_cuda_kernels()) {
      involved["adamw"] = {"adamw"};
      measure("adamw", kDeviceTolerance,
              [&] { return relative_error(run_adamw(backend), run_adamw(reference_)); });
    }
    for (auto& [label, check] : checks) {
      result.checks.push_back(check);
      if (check.passed()) continue;
      for (const std::string& op : involved[label]) result.rejected.emplace(set, op);
    }
  }

  DeviceChecks result;

 private:
  void attempt(KernelCheck& check, const std::function<double()>& error,
               const std::string& below) const {
    try {
      check.error = std::max(check.error, error());
    } catch (const c10::OutOfMemoryError&) {
      throw;  // No fault of the kernel's.
    } catch (const std::exception& thrown) {
      check.error = INFINITY;
      check.failure = first_line(thrown);
      if (!device_failure(device_)) return;
      throw InputError(
          "the {} kernel for {} made {} fault ({}); set TREADLE_KERNELS={} to run without that set",
          check.kernels, check.op, device_.str(), check.failure, below);
    }
  }

  Device device_;
  bool is_narrow_;
  Backend reference_ = Backend::for_device(at::kCPU, "reference");
  std::vector<OpSample> samples_;
  std::vector<TensorMap> expected_;
};

Backend checked_backend(Device device, const std::string& set, DType activations) {
  Backend unchecked = Backend::for_device(device, set);
  if (device.is_cpu()) return unchecked;
  const DeviceChecks found = check_device_kernels(device, set, activations);
  for (const KernelCheck& check : found.checks) {
    if (check.passed()) continue;
    warn(fmt::format("on {}, the {} kernel for {} {}; a slower one takes its place", device.str(),
                     check.kernels, check.op,
                     check.failure.empty()
                         ? fmt::format("is off its reference by {:.1e}", check.error)
                         : "failed (" + check.failure + ")"));
  }
  return Backend::for_device(device, set, found.rejected);
}

}  // namespace

std::vector<KernelCheck> check_kernels(uint64_t seed) {
  const Backend& reference = Backend::named("reference");
  const std::vector<OpSample> samples = op_samples(DType::f32, seed);
  std::vector<KernelCheck> checks;
  for (const std::string& name : Backend::tuned_names()) {
    const Backend& backend = Backend::named(name);
    std::map<std::string, double> errors;
    for (const OpSample& sample : samples) {
      if (backend.find(sample.label) == reference.find(sample.label)) continue;
      const double error = relative_error(sample.run(backend), sample.run(reference));
      errors[sample.label] = std::max(errors[sample.label], error);
    }
    errors["adamw"] = relative_error(run_adamw(backend), run_adamw(reference));
    for (const auto& [op, error] : errors) checks.push_back({name, op, error});
  }
  for (const cpu::Kernels* set : cpu::available_kernels()) {
    if (set->multiplies_in_bf16)
      std::ranges::move(check_bf16_gemms(*set, seed), std::back_inserter(checks));
  }
  return checks;
}

DeviceChecks check_device_kernels(Device device, std::string_view kernels, DType activations,
                                  uint64_t seed) {
  Backend::for_device(device, kernels);  // Refuses an unknown name.
  const std::optional<GpuModel> gpu = GpuModel::of(device);
  if (gpu) gpu->require(kernels, activations);
  if (const std::optional<std::string> failure = device_failure(device)) {
    throw InputError(
        "torch cannot run on {}: {}; install a build of torch that can, or set "
        "train.device=cpu",
        gpu ? gpu->str() : device.str(), *failure);
  }
  // Otherwise cuBLAS may add up the parts of a long sum in bf16.
  if (device.is_cuda()) at::globalContext().setAllowBF16ReductionCuBLAS(false);
  DeviceChecker checker(device, activations, seed);
  const auto& sets = Backend::kDeviceSets;
  for (size_t i = 0; sets.at(i) != kernels; ++i)
    checker.check_set(std::string(sets.at(i + 1)), std::string(sets[i]));
  return checker.result;
}

std::optional<std::string> device_kernel_set(std::string_view kernels, Device device) {
  kernels = Backend::asked_for(kernels);
  const bool is_device_set = std::ranges::count(Backend::kDeviceSets, kernels) > 0;
  if (device.is_cpu() && (!is_device_set || kernels == "reference")) return std::nullopt;
  if (kernels != "auto") return std::string(kernels);
  const std::optional<GpuModel> gpu = GpuModel::of(device);
  const bool takes_ours = device.is_cuda() && (!gpu || gpu->has_bf16_products());
  return takes_ours && cuda_kernels_built() ? "cuda" : "cudnn";
}

const Backend& choose_backend(std::string_view kernels, Device device, DType activations) {
  const std::optional<std::string> set = device_kernel_set(kernels, device);
  if (!set) return Backend::named(kernels);
  static std::mutex mutex;
  static std::map<std::tuple<std::string, std::string, DType>, Backend> chosen;
  const std::lock_guard lock(mutex);
  const std::tuple key(*set, device.str(), activations);
  if (!chosen.contains(key)) chosen.emplace(key, checked_backend(device, *set, activations));
  return chosen.at(key);
}

}  // namespace treadle
