// Carries weights from one model to another of the same definition, whatever their layouts.
#pragma once

#include "engine/model.h"

namespace treadle {

// Cuts the weights that training changes, in the dtypes that they compute in, into buckets of at
// most `bucket_bytes`. With adapters, those are all that changes.
class WeightBuckets {
 public:
  static constexpr int64_t kAlignment = 64;

  WeightBuckets(const ModelDefinition& model, int64_t bucket_bytes);

  std::vector<int64_t> sizes() const;
  // On every rank. Rank 0 gets the bucket in `out`, and the others pass nothing.
  void read(const Model& model, int64_t index, std::span<char> out) const;
  // On every rank, and each gets the bucket's bytes on its device. None pass through the host.
  Tensor gather(const Model& model, int64_t index) const;
  // Each rank takes its part of the whole bucket, from the host or from its device. From the first
  // of these calls until commit_weights, the model refuses its other methods.
  void write(Model& model, int64_t index, const Tensor& bytes) const;

 private:
  struct Entry {
    Piece piece;
    DType dtype;
    int64_t place;

    Tensor in(const Tensor& bytes) const;
    int64_t end() const { return place + piece.count * dtype_bytes(dtype); }
  };

  const std::vector<Entry>& bucket(int64_t index) const;
  void require_size(int64_t index, int64_t bytes) const;

  std::vector<std::vector<Entry>> buckets_;
};

// Throws InputError unless every bucket has been written.
void commit_weights(Model& model, int64_t version);

}  // namespace treadle
