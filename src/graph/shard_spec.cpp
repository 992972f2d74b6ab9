#include "graph/shard_spec.h"

namespace treadle {

DType ShardSpec::held_dtype(DType dtype, const Shape& whole, const Mesh& mesh) const {
  const int64_t shares = side == Side::inputs ? mesh.tp : 1;
  if (!is_packed(dtype) || whole.back() % (shares * block_size(dtype)) == 0) return dtype;
  return dtype == DType::mxfp4 ? DType::bf16 : DType::f32;
}

Shard::Shard(const Shape& whole, const ShardSpec& shard_spec, const Mesh& mesh, int rank)
    : shape_(whole), experts_{0, element_count(whole)} {
  if (shard_spec.by_expert) {
    experts_ = even_share(experts_.end, mesh.ep, mesh.index(Axis::ep, rank));
    shape_[0] /= mesh.ep;
  }
  period_ = experts_.size();
  run_ = {0, period_};
  if (shard_spec.side == ShardSpec::Side::none || mesh.tp == 1) return;

  const size_t dim = shard_spec.dim(whole.size());
  const int64_t size = whole[dim] / shard_spec.blocks;
  const int64_t inner = dim + 1 < whole.size() ? whole.back() : 1;
  const Interval own = even_share(size, mesh.tp, mesh.index(Axis::tp, rank));
  shape_[dim] = shard_spec.blocks * own.size();
  period_ = size * inner;
  run_ = {own.begin * inner, own.end * inner};
}

int64_t Shard::before(int64_t offset) const {
  const int64_t within = std::clamp(offset, experts_.begin, experts_.end) - experts_.begin;
  return within / period_ * run_.size() +
         std::clamp<int64_t>(within % period_ - run_.begin, 0, run_.size());
}

}  // namespace treadle
