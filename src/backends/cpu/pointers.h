// From a kernel call's tensors to the raw pointers that the CPU kernels take.
#pragma once

#include "backends/backend.h"

namespace treadle::tuned {

inline float* floats(const Tensor& tensor) { return tensor.data_ptr<float>(); }
inline int32_t* ints(const Tensor& tensor) { return tensor.data_ptr<int32_t>(); }

inline const float* optional_input(const KernelCall& c, size_t index) {
  return index < c.in.size() ? floats(c.in[index]) : nullptr;
}

inline cpu::Matrix matrix(const Tensor& w) {
  const DType dtype = dtype_of(w);
  return {w.data_ptr(), dtype, w.size(-2), elements_in(dtype, w.size(-1))};
}

// Whether one pass over so many elements takes longer than waking the other threads.
inline bool is_worth_threads(int64_t elements) { return elements >= int64_t{1} << 16; }
inline bool is_worth_threads(const Tensor& x) { return is_worth_threads(x.numel()); }

}  // namespace treadle::tuned
