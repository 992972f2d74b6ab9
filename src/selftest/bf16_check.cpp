#include "selftest/bf16_check.h"

#include <ATen/CPUGeneratorImpl.h>

#include "backends/packed.h"

namespace treadle {
namespace {

bool is_sound(const Backend& backend) {
  for (const KernelCheck& check : check_bf16_gemms(backend.cpu())) {
    if (check.passed()) continue;
    warn(fmt::format("the {} kernels are off by {:.1e} in {}; slower ones take their place",
                     check.kernels, check.error, check.op));
    return false;
  }
  return true;
}

const std::string& fastest_for_bf16() {
  static const std::string kName = [] {
    const std::vector<std::string> names = Backend::tuned_names(DType::bf16);
    return *std::ranges::find_if(names, [](const std::string& name) {
      return !Backend::named(name).multiplies_in_bf16() || is_sound(Backend::named(name));
    });
  }();
  return kName;
}

}  // namespace

std::vector<KernelCheck> check_bf16_gemms(const cpu::Kernels& set, uint64_t seed) {
  // No size of the first is a whole number of tiles. The others' rows are read where they lie, and
  // for a lone token by the narrow kernel.
  constexpr std::tuple<int64_t, int64_t, DType> kMatrices[] = {
      {117, 75, DType::bf16}, {80, 96, DType::bf16}, {80, 128, DType::nf4}};
  constexpr int64_t kTokens = 53;
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  const auto normal = [&](int64_t rows, int64_t columns) {
    return at::empty({rows, columns}).normal_(0, 1, generator).to(at::kBFloat16).to(at::kFloat);
  };
  const auto floats = [](const Tensor& x) { return x.data_ptr<float>(); };
  std::map<std::string, double> errors;
  const auto compare = [&](const char* op, const Tensor& actual, const Tensor& expected) {
    const Tensor error = (actual - expected).abs().max() / expected.abs().max();
    errors[op] = std::max(errors[op], error.nan_to_num(INFINITY).item<double>());
  };
  for (const auto& [out, in, dtype] : kMatrices) {
    const Tensor x = normal(kTokens, in), dy = normal(kTokens, out), w = normal(out, in);
    const Tensor stored = is_packed(dtype) ? quantize_nf4(w.flatten()) : w.to(at::kBFloat16);
    if (is_packed(dtype)) w.copy_(unpack(stored, w.numel()).view_as(w));
    if (set.multiplies_in_bf16) w.copy_(w.to(at::kBFloat16));
    const Tensor y = at::empty_like(dy), dx = at::empty_like(x);
    const Tensor dw = w.clone(), alone = at::empty({out});
    const cpu::Matrix matrix{stored.data_ptr(), dtype, out, in};
    set.linear(floats(x), kTokens, matrix, nullptr, floats(y));
    set.linear(floats(x[20]), 1, matrix, nullptr, floats(alone));
    set.linear_input_grad(floats(dy), kTokens, matrix, nullptr, floats(dx));
    set.linear_weight_grad(floats(dy), floats(x), kTokens, out, in, floats(dw));
    compare("linear", y, x.mm(w.t()));
    compare("linear_input_grad", dx, dy.mm(w));
    compare("linear_weight_grad", dw, w.addmm(dy.t(), x));
    compare("invariance", alone, y[20]);
  }
  std::vector<KernelCheck> checks;
  for (const auto& [op, error] : errors) {
    checks.push_back({std::string(set.name), op, error});
    if (op == "invariance") checks.back().tolerance = 0;
  }
  return checks;
}

std::string cpu_kernel_set(std::string_view kernels, DType matrices) {
  if (Backend::asked_for(kernels) == "auto" && matrices == DType::bf16) return fastest_for_bf16();
  const Backend& backend = Backend::named(kernels);
  if (backend.multiplies_in_bf16() && matrices != DType::bf16) {
    throw InputError("the {} kernels multiply in bfloat16, so they need model.dtype=bfloat16",
                     backend.name());
  }
  return std::string(backend.name());
}

}  // namespace treadle
