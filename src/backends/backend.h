// Kernels, registered by the name of their op.
#pragma once

#include <array>
#include <set>
#include <string_view>
#include <unordered_map>

#include "backends/arena.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/key_table.h"
#include "graph/graph.h"

namespace treadle {

class Backend;

// One output of a running node.
struct OutputSlot {
  Shape shape;
  at::ScalarType dtype = at::kFloat;
  bool wanted = true;
  Tensor sink;  // The gradient buffer that this output is only added to, if any.
  Tensor tensor;
};

// What a kernel sees. Inputs are contiguous and on its device, and a kernel leaves them as they
// are, but for `output_from`.
struct KernelCall {
  const Op& base_op;
  const Backend& backend;
  Arena& arena;
  const AttentionLayout& layout;
  std::span<const Tensor> in;
  std::span<OutputSlot> out;
  LayoutCache& cache;

  template <typename T>
  const T& op() const {
    return static_cast<const T&>(base_op);
  }

  Device device() const { return arena.device(); }
  // The layout, on the device. With a window it is right only for steps of decoding.
  const KeyTable& key_table(int64_t window = 0) const;
  // Hands the call to the backend's fallback.
  void fall_back() const;

  // A kernel gives each wanted output in one of three ways: it fills `output`, adds to
  // `accumulator` or `output_from`, or hands over a tensor with `set`.
  const Tensor& output(size_t index) const;
  const Tensor& accumulator(size_t index) const;
  // An output that starts with an input's values. It is that input, if nothing else holds it.
  const Tensor& output_from(size_t index, size_t input) const;
  void set(size_t index, const Tensor& tensor) const;
};

struct Kernel {
  void (*run)(const KernelCall&) = nullptr;
  bool is_invariant = false;  // Whether a row gets the same bits in any batch.

  Kernel() = default;
  Kernel(void (*run)(const KernelCall&))
      : run(run) {}  // Implicit, so that a table lists functions.
  void operator()(const KernelCall& call) const { run(call); }
  bool operator==(const Kernel&) const = default;
};
inline Kernel invariant(Kernel kernel) {
  kernel.is_invariant = true;
  return kernel;
}
using KernelTable = std::unordered_map<std::string_view, Kernel>;

class Backend {
 public:
  // "reference" is plain ATen, for any dtype. A tuned set goes by its name, and falls back on the
  // reference for ops that have nothing to tune. "auto" is what `asked_for` makes of it, or else
  // the fastest set in fp32. Throws InputError if this machine cannot run the set.
  static const Backend& named(std::string_view name);
  // `name`, or for "auto" the variable TREADLE_KERNELS if that is set.
  static std::string_view asked_for(std::string_view name);
  // The tuned sets that this machine can run with such matrices, fastest first.
  static std::vector<std::string> tuned_names(DType matrices = DType::f32);

  // Pairs of a set's name and an op that it must leave to the set below.
  using Rejected = std::set<std::pair<std::string, std::string>>;
  // The sets for a GPU, each lying on the one before: "reference", "aten", which lowers ops to the
  // libraries in torch, "cudnn", which has a faster attention, and "cuda", our own kernels. They
  // take bf16 activations, and also run on the CPU. Nothing is checked here; see choose_backend.
  static constexpr std::array<std::string_view, 4> kDeviceSets = {"reference", "aten", "cudnn",
                                                                  "cuda"};
  static Backend for_device(Device device, std::string_view name, const Rejected& rejected = {});

  std::string_view name() const { return name_; }
  Device device() const { return device_; }
  bool is_for_devices() const { return !fallbacks_.empty(); }
  bool multiplies_in_bf16() const { return cpu_ && cpu_->multiplies_in_bf16; }
  bool has_cuda_kernels() const { return name_ == "cuda"; }
  // Whether the kernels of all the graph's ops are. An op without a kernel only moves data.
  bool is_invariant(const Graph& graph) const;
  Kernel find(std::string_view op) const;
  // What would serve the op without our CUDA kernels.
  Kernel fallback(std::string_view op) const;
  const cpu::Kernels& cpu() const { return *cpu_; }

  // Over all the tensors, with one wait for the device.
  double sum_of_squares(std::span<const Tensor> tensors) const;
  // Updates `master`, copies it to `weight` if that is another tensor, and zeroes `grad`.
  void adamw(const cpu::AdamWStep& step, const Tensor& master, const Tensor& weight,
             const Tensor& grad, const Tensor& exp_avg, const Tensor& exp_avg_sq) const;

 private:
  explicit Backend(const cpu::Kernels* cpu);

  const cpu::Kernels* cpu_;
  std::string name_;
  Device device_ = at::kCPU;
  KernelTable kernels_, fallbacks_;
  bool cuda_adamw_ = false;
};

void add_reference_layer_kernels(KernelTable& table);
void add_reference_head_kernels(KernelTable& table);
void add_reference_loss_kernels(KernelTable& table);
void add_reference_expert_kernels(KernelTable& table);
void add_reference_latent_kernels(KernelTable& table);
void add_reference_recurrent_kernels(KernelTable& table);
void add_reference_fused_kernels(KernelTable& table);
void add_reference_share_kernels(KernelTable& table);
void add_reference_packed_kernels(KernelTable& table);
void add_replace_rows_kernels(KernelTable& table);
// Runs the op's reference kernel with fp32 in place of bf16, and rounds its outputs.
void run_widened_reference(const KernelCall& call);
void widen_reference_kernels(KernelTable& table);
void add_aten_attention_kernels(KernelTable& table);
void add_aten_expert_kernels(KernelTable& table);
void add_aten_head_kernels(KernelTable& table);
void add_aten_latent_kernels(KernelTable& table);
void add_aten_layer_kernels(KernelTable& table);
void add_aten_recurrent_kernels(KernelTable& table);
void add_cudnn_kernels(KernelTable& table);
void add_tuned_expert_kernels(KernelTable& table);
void add_tuned_latent_kernels(KernelTable& table);
void add_tuned_layer_kernels(KernelTable& table);
void add_tuned_recurrent_kernels(KernelTable& table);
void add_tuned_head_kernels(KernelTable& table);
void add_tuned_packed_kernels(KernelTable& table);

}  // namespace treadle
