#include "passes/fuse_neighbours.h"

#include <algorithm>

#include "ops/collectives.h"
#include "ops/fused.h"

namespace treadle {
namespace {

// Nodes keep their places until the end. One that has been absorbed has no op.
class Fuser {
 public:
  explicit Fuser(Graph& graph)
      : nodes(graph.take_nodes()), makers_(graph.num_values()), readers_(graph.num_values()) {
    for (Node& node : nodes) {
      for (Value input : node.inputs) readers_[input.id].push_back(&node);
      for (Value output : node.outputs) makers_[output.id] = &node;
    }
    for (const auto& [name, value] : graph.results()) readers_[value.id].push_back(&result_);
  }

  void fuse_row_ops(Node& node) {
    if (node.as<ops::Add>()) fuse_with_norm(node);
    if (node.as<ops::NormGrad>()) fuse_with_add(node);
    if (node.as<ops::Rope>()) fuse_with_cache_write(node);
    if (node.as<ops::Split>()) fuse_with_activations(node);
  }

  void fuse_epilogues(Node& node) {
    if (const auto* op = node.as<ops::Linear>()) fuse_with_add(node, *op);
    if (const auto* op = node.as<ops::LinearInputGrad>()) fuse_with_add(node, *op);
  }

  std::vector<Node> nodes;

 private:
  template <typename T>
  Node* only_reader(Value value) const {
    const std::vector<Node*>& readers = readers_[value.id];
    return readers.size() == 1 && readers[0]->as<T>() ? readers[0] : nullptr;
  }

  template <typename T>
  void replace(Node& node, T op, Values inputs, Values outputs) {
    node = {std::make_shared<const T>(std::move(op)), std::move(inputs), std::move(outputs),
            node.scope};
    for (Value output : node.outputs) makers_[output.id] = &node;
  }

  void fuse_with_norm(Node& add) {
    const Value sum = add.outputs[0];
    if (readers_[sum.id].empty()) return;
    Node& norm = *readers_[sum.id].front();
    if (!norm.as<ops::Norm>() || norm.scope.phase != add.scope.phase ||
        std::ranges::count(norm.inputs.begin() + 1, norm.inputs.end(), sum) > 0) {
      return;
    }
    Values inputs = add.inputs;
    inputs.insert(inputs.end(), norm.inputs.begin() + 1, norm.inputs.end());
    replace(norm, ops::AddNorm(*norm.as<ops::Norm>()), inputs, {sum, norm.outputs[0]});
    add.op = nullptr;
  }

  // The node that adds the first output to a value that is there already, and that value.
  std::pair<Node*, Value> adder_of(const Node& node) const {
    Node* const add = only_reader<ops::Add>(node.outputs[0]);
    if (!add) return {};
    const Value other = add->inputs[add->inputs[0] == node.outputs[0] ? 1 : 0];
    return {makers_[other.id] < &node ? add : nullptr, other};
  }

  void fuse_with_add(Node& grad) {
    const auto [add, other] = adder_of(grad);
    if (!add) return;
    Values inputs = grad.inputs;
    inputs.push_back(other);
    replace(grad, ops::NormGradAdd(*grad.as<ops::NormGrad>()), inputs,
            {add->outputs[0], grad.outputs[1]});
    add->op = nullptr;
  }

  template <typename Product>
  void fuse_with_add(Node& product, const Product& op) {
    const auto [add, other] = adder_of(product);
    // A collective is to run beside the product.
    if (!add || makers_[other.id]->template as<ops::Collective>()) return;
    Values inputs = product.inputs;
    inputs.insert(inputs.begin(), other);
    replace(product, ops::ProductAdd(op), inputs, add->outputs);
    add->op = nullptr;
  }

  void fuse_with_cache_write(Node& rope) {
    Node* const write = only_reader<ops::CacheWrite>(rope.outputs[0]);
    if (!write || write->inputs[1] != rope.outputs[0]) return;
    replace(*write, ops::RopeCacheWrite(*rope.as<ops::Rope>()),
            {write->inputs[0], rope.inputs[0], write->inputs[2], rope.inputs[1]}, write->outputs);
    rope.op = nullptr;
  }

  // The node that joins an activation's two gradients, if nothing else reads them.
  Node* joiner_of(const Node& grad) const {
    Node* const concat = only_reader<ops::Concat>(grad.outputs[0]);
    const bool joins = concat && concat->as<ops::Concat>()->heads == 1 &&
                       concat->inputs == grad.outputs && only_reader<ops::Concat>(grad.outputs[1]);
    return joins ? concat : nullptr;
  }

  void fuse_with_activations(Node& split) {
    const Values& halves = split.outputs;
    if (split.as<ops::Split>()->heads != 1 || halves.size() != 2) return;
    const std::vector<Node*>& readers = readers_[halves[0].id];
    const auto takes_halves = [&](const Node* node) {
      if (node->as<ops::Activation>()) return node->inputs == halves;
      return node->as<ops::ActivationGrad>() &&
             Values(node->inputs.begin() + 1, node->inputs.end()) == halves && joiner_of(*node);
    };
    if (readers != readers_[halves[1].id] || !std::ranges::all_of(readers, takes_halves)) return;

    for (Node* node : readers) {
      const ops::Nonlinearity f = node->as<ops::ActivationBase>()->f;
      if (node->as<ops::Activation>()) {
        replace(*node, ops::GatedHalves(f), split.inputs, node->outputs);
        continue;
      }
      Node& concat = *joiner_of(*node);
      replace(*node, ops::GatedHalvesGrad(f), {node->inputs[0], split.inputs[0]}, concat.outputs);
      concat.op = nullptr;
    }
    split.op = nullptr;
  }

  std::vector<const Node*> makers_;
  std::vector<std::vector<Node*>> readers_;  // As they were at first, in order.
  Node result_;                              // Reads the graph's results.
};

bool fuse(Stage& stage, void (Fuser::*rules)(Node&)) {
  Fuser fuser(stage.graph);
  std::vector<Node>& nodes = fuser.nodes;
  for (Node& node : nodes) (fuser.*rules)(node);
  const auto is_kept = [](const Node& node) { return node.op != nullptr; };
  for (size_t& end : stage.ends) {
    end = std::count_if(nodes.begin(), nodes.begin() + static_cast<ptrdiff_t>(end), is_kept);
  }
  for (const Node& node : nodes) {
    if (is_kept(node)) stage.graph.put_back(node);
  }
  stage.graph.verify();
  return stage.graph.nodes().size() != nodes.size();
}

}  // namespace

bool fuse_row_ops(Stage& stage) { return fuse(stage, &Fuser::fuse_row_ops); }
bool fuse_epilogues(Stage& stage) { return fuse(stage, &Fuser::fuse_epilogues); }

}  // namespace treadle
