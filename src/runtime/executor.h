// Runs a graph.
#pragma once

#include <atomic>

#include "distributed/collectives.h"
#include "runtime/feed.h"

namespace treadle {

struct Bindings {
  TensorMap parameters;
  TensorMap sinks;  // What accumulate_grad adds to, and what store fills.
};

// One batch on its way through a graph.
class Frame {
 public:
  // What the next `receive` takes, or the last `send` gave.
  std::vector<Tensor> mail;
  // Called after each accumulate_grad, with its parameter's name.
  std::function<void(const std::string&)> on_gradient;

 private:
  friend class Executor;

  struct InFlight {
    const Node* node;
    Arrival arrival;
  };

  // Waits for it, if a collective is still to bring it.
  const Tensor& value(Value value);

  const Feed* feed_ = nullptr;
  std::span<const Tensor> parameters_;
  Sizes sizes_;
  std::vector<Tensor> values_;
  std::vector<InFlight> in_flight_;
  std::map<int64_t, LayoutCache> layout_caches_;  // By window.
  size_t next_ = 0;
};

// A graph with its kernels and parameters looked up, ready for batches of any shape. Each value is
// freed after its last use, and a collective is awaited at the first use of an output.
//
// All values lie on the backend's device. The host waits for that only to learn how many rows other
// ranks send to its experts.
class Executor {
 public:
  Executor(Graph graph, const Backend& backend, const Bindings& bindings = {}, World world = {});

  const Graph& graph() const { return *graph_; }
  const Backend& backend() const { return *backend_; }
  Device device() const { return backend_->device(); }

  // Returns the graph's results. Throws Cancelled between two nodes once `cancel` is set.
  TensorMap run(const Feed& feed, const std::atomic<bool>* cancel = nullptr) const;

  // The same in parts. The feed must outlive the frame.
  Frame start(const Feed& feed) const;
  // Runs the nodes before the one numbered `end`, as far as they have not run.
  void run_until(Frame& frame, size_t end, const std::atomic<bool>* cancel = nullptr) const;
  TensorMap results(Frame& frame) const;

 private:
  struct Step {
    const Node* node = nullptr;
    Kernel kernel;  // Empty for the ops that the executor serves itself.
    Tensor sink;
    bool is_parameter = false;
    int64_t window = 0;
    Types types;
    std::vector<OutputSlot> outputs;
    Values last_uses;
  };

  void run_step(const Step& step, Frame& frame) const;
  void serve(const Step& step, std::span<const Tensor> in, std::span<OutputSlot> out,
             Frame& frame) const;

  std::shared_ptr<const Graph> graph_;
  const Backend* backend_;
  World world_;
  std::shared_ptr<Arena> arena_ = Arena::shared(device());
  std::vector<Step> steps_;
  std::vector<Tensor> parameters_;  // By value. They are the same in every frame.
};

}  // namespace treadle
