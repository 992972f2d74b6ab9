// cuDNN's attention over sequences of different lengths, as a Flash call.
#pragma once

#include "backends/aten/flash.h"

namespace treadle::aten {

struct Cudnn {
  // For shorter sequences it would save less than building its plans costs.
  static constexpr int64_t kLeastQueries = 512;

  const Flash& call;

  // The rest of these are as Flash's.
  bool takes(const Tensor& q) const;
  std::array<Tensor, 2> forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                double scale) const;
  std::array<Tensor, 3> backward(const Tensor& dout, const Tensor& q, const Tensor& k,
                                 const Tensor& v, const Tensor& out, const Tensor& lse,
                                 double scale) const;
};

}  // namespace treadle::aten
