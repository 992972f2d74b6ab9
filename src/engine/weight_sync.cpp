#include "engine/weight_sync.h"

#include "base/round_up.h"
#include "base/settings.h"
#include "base/stream_copy.h"

namespace treadle {

WeightBuckets::WeightBuckets(const ModelDefinition& model, int64_t bucket_bytes) {
  require_setting(bucket_bytes >= kAlignment, "bucket_bytes", bucket_bytes,
                  fmt::format("{} or more", kAlignment));
  const int64_t room = bucket_bytes / kAlignment * kAlignment;
  int64_t filled = room;
  for (const ParameterSpec& p : model.parameters) {
    if (!p.is_trainable() && (p.role != Role::buffer || !model.adapters.empty())) continue;
    for (int64_t offset = 0, total = element_count(p.shape); offset < total;) {
      if (filled == room) {
        buckets_.emplace_back();
        filled = 0;
      }
      const int64_t count = std::min(total - offset, (room - filled) / dtype_bytes(p.dtype));
      buckets_.back().push_back({{p.name, offset, count}, p.dtype, filled});
      filled = round_up(buckets_.back().back().end(), kAlignment);
      offset += count;
    }
  }
}

Tensor WeightBuckets::Entry::in(const Tensor& bytes) const {
  return bytes.slice(0, place, end()).view(scalar_type(dtype));
}

std::vector<int64_t> WeightBuckets::sizes() const {
  std::vector<int64_t> sizes;
  sizes.reserve(buckets_.size());
  for (const std::vector<Entry>& entries : buckets_) sizes.push_back(entries.back().end());
  return sizes;
}

const std::vector<WeightBuckets::Entry>& WeightBuckets::bucket(int64_t index) const {
  if (index < 0 || index >= std::ssize(buckets_)) {
    throw InputError("the weights make {} buckets, and there is none numbered {}", buckets_.size(),
                     index);
  }
  return buckets_[index];
}

void WeightBuckets::require_size(int64_t index, int64_t bytes) const {
  if (const int64_t size = bucket(index).back().end(); bytes != size) {
    throw InputError("bucket {} of the weights has {} bytes, and its buffer {}", index, size,
                     bytes);
  }
}

void WeightBuckets::read(const Model& model, int64_t index, std::span<char> out) const {
  model.require_whole();
  const std::vector<Entry>& entries = bucket(index);
  collect(
      model.definition(), model.placement(), {&model.shares()},
      [&](const auto& readers) {
        require_size(index, std::ssize(out));
        int64_t end = 0;
        for (const Entry& entry : entries) {
          std::fill(out.begin() + end, out.begin() + entry.place, 0);
          stream_copy(out.data() + entry.place, readers[0](entry.piece).data_ptr(),
                      entry.end() - entry.place);
          end = entry.end();
        }
      },
      /*widens=*/false);
}

// One rank fills each element and the others leave it at zero, so a sum carries its bits to all.
// Transfers from each rank to the first would take an NCCL communicator for each.
Tensor WeightBuckets::gather(const Model& model, int64_t index) const {
  model.require_whole();
  const std::vector<Entry>& entries = bucket(index);
  const RankPlacement& placement = model.placement();
  TensorMap answered;
  for (const Entry& entry : entries) {
    const ParameterSpec& parameter = model.definition().parameter(entry.piece.parameter);
    if (placement.partition.answers_for(parameter, placement.rank))
      answered[parameter.name] = model.shares().at(parameter.name);
  }
  const Slices own(model.definition(), placement, Extent::share, answered);
  const Tensor bytes = at::zeros({round_up(entries.back().end(), kAlignment)},
                                 at::device(model.device()).dtype(at::kByte));
  for (const Entry& entry : entries) own.read(entry.piece, entry.in(bytes));
  placement.reduce(bytes.view(at::kInt), "gathering the weights");
  return bytes.narrow(0, 0, entries.back().end());
}

void WeightBuckets::write(Model& model, int64_t index, const Tensor& bytes) const {
  require_size(index, bytes.numel());
  if (!model.missing_buckets) {
    model.missing_buckets.emplace();
    for (int64_t other = 0; other < std::ssize(buckets_); ++other)
      model.missing_buckets->insert(other);
  }
  model.missing_buckets->erase(index);
  ++model.revision;
  for (const Slices& target : model.slices()) {
    for (const Entry& entry : bucket(index)) target.write(entry.piece, entry.in(bytes));
  }
}

void commit_weights(Model& model, int64_t version) {
  if (!model.missing_buckets || !model.missing_buckets->empty()) {
    throw InputError("bucket {} of the new weights has not been written",
                     model.missing_buckets ? *model.missing_buckets->begin() : 0);
  }
  model.missing_buckets.reset();
  model.version = version;
}

}  // namespace treadle
