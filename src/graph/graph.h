// A model, a loss and their backward pass as one list of ops, valid for every batch shape.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/type.h"

namespace treadle {

// A tensor in a graph. The default is "none": an absent input, or a gradient that is zero.
struct Value {
  int32_t id = -1;

  explicit operator bool() const { return id >= 0; }
  bool operator==(const Value&) const = default;
};
using Values = std::vector<Value>;

class Graph;
class Sharder;
struct Node;

// A node's inputs and outputs in one batch, from which its op works out its cost.
struct Operands {
  Types in;
  const Sizes& sizes;
  std::vector<double> in_bytes;
  std::vector<double> out_bytes;  // 0 for an output that nothing reads.
};

// What a node asks of a device, for the planner.
struct OpCost {
  enum class Rate { matrix, attention, sparse };

  bool runs_kernel = true;
  double flops = 0;
  Rate rate = Rate::matrix;  // Which of the device's rates that arithmetic reaches.
  double moved_bytes = 0;    // Read from memory, or written to it.
  double scratch_bytes = 0;  // Held only while it runs.
};

// Where an op's outputs lie.
enum class OutputMemory { own, first_input, outside_the_run };

// What an op carries along a path of the forest, from one token to the next. The sampler's caches,
// the keys that a kernel is shown and the planner's memory follow from it.
struct LayerState {
  // If not 0, it reads the rows of a token and of those just before it: this many in all.
  int64_t window = 0;
  // If not 0, it hands on so many numbers. See ops/recurrent.h.
  int64_t width = 0;
  bool needs_whole_path = false;  // Whether one rank must have all of a sequence's tokens.
};

// What an op means, apart from any tensor or device. Kernels are registered under its name.
struct Op {
  virtual ~Op() = default;

  virtual std::string_view name() const = 0;
  // Its settings, for the text form.
  virtual std::string attributes() const { return {}; }
  // The types of the outputs. Throws GraphError when the inputs do not fit.
  virtual Types infer(const Types& in) const = 0;
  // Appends the nodes that give each input's gradient from `dy`, the outputs' gradients, and
  // returns those gradients; trailing inputs without one may be left off. Unneeded nodes are
  // removed afterwards. The default throws.
  virtual Values backward(Graph& graph, const Node& node, const Values& dy) const;
  // Writes one rank's share of the node. The default computes all of it, on whole inputs.
  virtual void shard(Sharder& sharder, const Node& node) const;
  // The arithmetic of its matrix products, for a batch of these sizes.
  virtual double flops(const Types&, const Sizes&) const { return 0; }
  // The default takes `flops`, reads each input once and writes each output once.
  virtual OpCost cost(const Operands& operands) const;
  virtual OutputMemory output_memory() const { return OutputMemory::own; }
  virtual LayerState layer_state(const Types&) const { return {}; }
  // Adds the sizes that a plan takes for symbols which only running the op would bind.
  virtual void assume_sizes(const Types&, Sizes&) const {}
  // Whether it adds its input to a parameter's gradient, which the input's own kernel may do for
  // it.
  virtual bool accumulates_gradient() const { return false; }
  // Whether gradients flow through it at all.
  virtual bool is_differentiable() const { return true; }
  // Whether it must run even when nothing reads its outputs.
  virtual bool has_effects() const { return false; }
  // Whether running it again costs less than keeping its outputs for the backward pass.
  virtual bool is_cheap() const { return false; }
  // Whether a row of each output depends on that row alone of the inputs that have a row for each
  // token.
  virtual bool is_row_wise() const { return false; }
  // Whether two ranks can get different outputs from equal inputs.
  virtual bool depends_on_rank() const { return false; }
};

enum class Phase { forward, backward };

// Where a node belongs: a decoder layer's index, or one of these.
struct Scope {
  static constexpr int kEmbedding = -3;
  static constexpr int kFinalNorm = -2;
  static constexpr int kHead = -1;  // With the losses.

  int layer = kHead;
  Phase phase = Phase::forward;
};

struct Node {
  std::shared_ptr<const Op> op;
  Values inputs;
  Values outputs;
  Scope scope;

  // The op if it is a T, else null.
  template <typename T>
  const T* as() const {
    return dynamic_cast<const T*>(op.get());
  }
};

// Nodes stand in the order in which they run. A pass takes the nodes out and puts back those that
// it keeps, so values never change their identity or type.
class Graph {
 public:
  // Given to the nodes that are added from now on.
  Scope scope;

  // Appends a node and returns its outputs.
  Values append(std::shared_ptr<const Op> op, const Values& inputs);
  template <typename T>
  Values add_all(T op, const Values& inputs = {}) {
    return append(std::make_shared<const T>(std::move(op)), inputs);
  }
  // As add_all, returning the first output.
  template <typename T>
  Value add(T op, const Values& inputs = {}) {
    return add_all(std::move(op), inputs).at(0);
  }

  const std::vector<Node>& nodes() const { return nodes_; }
  std::vector<Node> take_nodes() { return std::exchange(nodes_, {}); }
  void put_back(Node node) { nodes_.push_back(std::move(node)); }

  size_t num_values() const { return types_.size(); }
  // By value, since adding a node moves the types.
  Type type(Value value) const { return types_.at(value.id); }
  Types types(const Values& values) const;

  // The values that a run returns, by name.
  std::map<std::string, Value, std::less<>>& results() { return results_; }
  const std::map<std::string, Value, std::less<>>& results() const { return results_; }

  // Throws GraphError unless each value is defined once, before its uses, with the type that its
  // op infers.
  void verify() const;

  // A line for each node, such as "%2: f32[tokens,8] = linear(%0, %1)", then the results.
  std::string str() const;

 private:
  std::vector<Node> nodes_;
  Types types_;
  std::map<std::string, Value, std::less<>> results_;
};

}  // namespace treadle
