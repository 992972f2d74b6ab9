// Packed weights, for the ops and kernels that cannot read them as they are.
#pragma once

#include "ops/rules.h"

namespace treadle::ops {

// w[..., K] -> its values in `dtype`.
struct Unpack final : Op {
  DType dtype;

  explicit Unpack(DType dtype) : dtype(dtype) {}
  std::string_view name() const override { return "unpack"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {in[0].with_dtype(dtype)};
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
  bool is_cheap() const override { return true; }
};

}  // namespace treadle::ops
