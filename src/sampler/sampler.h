// A model's sampler: requests are submitted and aborted at any time, and advance a pass at a time.
#pragma once

#include <deque>

#include "compiler/compile.h"
#include "engine/kept_activations.h"
#include "engine/model.h"
#include "passes/replay_routing.h"
#include "passes/use_kv_cache.h"
#include "sampler/fixed_steps.h"

namespace treadle {

// What it has computed stays in its cache for later requests, until the weights change or the model
// needs the memory to score or train. Running requests are then computed again.
//
// The replicas move in step, since they may share experts, and every rank follows all of them. So
// every rank must make the same calls, and gets all the draws.
class Sampler final : public Resident {
 public:
  // The model's own, unless that is busy or has other options, in which case a new one takes its
  // place. The model must outlive it.
  static std::shared_ptr<Sampler> of(Model& model, const SamplerOptions& options = {});
  Sampler(Model& model, const SamplerOptions& options);

  // Throws InputError, naming `what`, on a request that the model cannot take.
  void check(const Request& request, std::string_view what) const;
  // No running request may have that id.
  void submit(int64_t id, Request request);
  void abort(int64_t id);
  bool has_work() const;
  // Runs one pass, which may draw nothing.
  std::vector<Draw> step();

  // If a trainer wants them, keeps the activations of the requests to come, which must fit
  // `extent`.
  void keep_activations(const Recorder::Extent& extent);
  void release() override;

  // Whether the last pass held no prompt token, and whether it was replayed from a recording.
  bool only_decoded() const { return only_decoded_; }
  bool was_replayed() const { return was_replayed_; }

 private:
  Program compile(const KeptNodes* kept) const;
  void clear_cache();
  // The runner holds any copies of the weights until those change or their memory is needed.
  void take_weights();
  bool should_keep_recordings() const;
  // Gives the cache's tensors the rows that the batcher now counts on.
  void grow_cache();
  TensorMap run(DecodeBatch& batch);
  std::vector<Draw> run_pass();

  Model& model_;
  SamplerOptions options_;
  int64_t revision_;  // Of the weights behind the cache.
  int64_t first_revision_ = revision_;
  Routers routers_;  // Those that are recorded.
  std::vector<CacheInput> caches_;
  std::deque<Batcher> batchers_;  // By replica.
  std::vector<Stage> stages_;
  std::unique_ptr<Runner> runner_, keeping_runner_;
  Feed feed_;  // Holds the cache.
  std::unique_ptr<FixedSteps> fixed_steps_;
  Recorder recorder_;
  bool only_decoded_ = false, was_replayed_ = false;
};

}  // namespace treadle
