// From a kernel call's tensors to the raw pointers and the stream that the CUDA kernels take.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/kernels/kernels.h"

namespace treadle::cuda_ops {

// The kernels and the current stream of the arena's device, for one call. Its scratch memory goes
// back when it ends, which is safe because whatever takes it next runs on the same stream.
class Launcher final : public cuda::Queue {
 public:
  explicit Launcher(Arena& arena);

  const cuda::Kernels& kernels;

  void* scratch(int64_t bytes) override;

 private:
  Arena& arena_;
  std::vector<Tensor> scratch_;
};

// Returns false, before it has written anything, if the call is not for it.
using Attempt = bool (*)(const KernelCall&, Launcher&);

void attempt_or_fall_back(const KernelCall& c, Attempt attempt);

template <Attempt kAttempt>
void kernel(const KernelCall& c) {
  attempt_or_fall_back(c, kAttempt);
}

// They throw GraphError for a tensor that is neither fp32 nor bf16.
cuda::In in(const Tensor& x);
cuda::Out out(const Tensor& x);

inline cuda::In optional_in(const KernelCall& c, size_t index) {
  return index < c.in.size() ? in(c.in[index]) : cuda::In();
}
inline float* floats(const Tensor& x) { return x.data_ptr<float>(); }
inline int32_t* ints(const Tensor& x) { return x.data_ptr<int32_t>(); }
inline int width(const Tensor& x) { return static_cast<int>(x.size(-1)); }

// Runs add(fp32 sums) for an output that is a sum, whatever its dtype, and returns its verdict.
template <typename Add>
bool accumulate(const KernelCall& c, size_t index, Add add) {
  if (c.out[index].dtype == at::kFloat) return add(floats(c.accumulator(index)));
  const Tensor sums = c.arena.allocate(c.out[index].shape, at::kFloat).zero_();
  if (!add(floats(sums))) return false;
  c.set(index, sums);
  return true;
}

void add_layer_kernels(KernelTable& table);
void add_head_kernels(KernelTable& table);
void add_attention_kernels(KernelTable& table);
void add_expert_kernels(KernelTable& table);

}  // namespace treadle::cuda_ops
