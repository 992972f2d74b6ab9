// Steps of decoding in a few fixed shapes, on tensors that stay where they are, so that a GPU can
// replay each shape as a CUDA graph instead of having every kernel launched again.
#pragma once

#include "runtime/cuda_graph.h"
#include "runtime/executor.h"
#include "sampler/batcher.h"

namespace treadle {

// The number of samples is padded to a power of two, and the most keys are bounded by one. A row of
// padding is a sequence of one token, whose key lies in a spare slot of the cache.
class FixedSteps {
 public:
  // `caches` holds the caches, whose last slots are the spare ones. The executor must outlive it.
  FixedSteps(const Executor& executor, Feed caches);

  static bool takes(const DecodeBatch& batch) {
    return !batch.has_prefill && !batch.tokens.empty();
  }
  // The graph's results, on the host.
  TensorMap run(DecodeBatch batch);
  // How many of the steps so far were replayed.
  int64_t replays() const { return replays_; }

 private:
  struct Bucket {
    Feed feed;
    TensorMap results;
    CudaGraphRecorder::Work replay;
  };

  Bucket& bucket_for(const DecodeBatch& batch);
  void record(Bucket& bucket);

  const Executor* executor_;
  Feed caches_;
  std::unique_ptr<CudaGraphRecorder> recorder_;
  bool records_;
  int64_t replays_ = 0;
  std::map<std::pair<int64_t, int64_t>, Bucket> buckets_;
};

// Puts the batch's inputs, on the host, and its sizes into `feed`, and moves its layout there.
void feed_decoding(Feed& feed, DecodeBatch& batch);

}  // namespace treadle
