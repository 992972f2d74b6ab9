#include "passes/gather_weights.h"

#include <algorithm>
#include <deque>
#include <span>

#include "ops/collectives.h"
#include "ops/movement.h"
#include "ops/sources.h"

namespace treadle {
namespace {

constexpr size_t kSumsInFlight = 2;

class Gatherer {
 public:
  Gatherer(Graph& graph, std::span<const Node> nodes, const SharedOutWeights& weights)
      : graph_(graph), weights_(weights), parameters_(graph.num_values()) {
    for (const Node& node : nodes) {
      const auto* op = node.as<ops::Parameter>();
      if (op && weights.contains(op->key)) parameters_[node.outputs[0].id] = op;
    }
  }

  void rewrite_pass(std::span<const Node> nodes) {
    const std::vector<Layer> layers = layers_of(nodes);
    std::map<int32_t, Value> current, next;
    size_t begun = 0;
    for (size_t i = 0; i < nodes.size(); ++i) {
      const Node& node = nodes[i];
      graph_.scope = node.scope;
      if (begun < layers.size() && layers[begun].first_reader == i) {
        current = begun == 0 ? start_gathers(layers[0]) : next;
        if (++begun < layers.size()) next = start_gathers(layers[begun]);
      }
      const auto* accumulate = node.as<ops::AccumulateGrad>();
      if (accumulate && weights_.contains(accumulate->key)) {
        start_sum(node, weights_.at(accumulate->key));
      } else if (!node.as<ops::Parameter>() || !parameters_[node.outputs[0].id]) {
        if (node.as<ops::Send>()) add_sums(0);
        Node own = node;
        for (Value& input : own.inputs) {
          if (parameters_[input.id]) input = in_shape(current.at(input.id), graph_.type(input));
        }
        graph_.put_back(std::move(own));
      }
    }
    add_sums(0);
  }

 private:
  struct Layer {
    int scope;
    size_t first_reader;
    Values weights;
  };

  std::vector<Layer> layers_of(std::span<const Node> nodes) const {
    std::vector<Layer> layers;
    for (size_t i = 0; i < nodes.size(); ++i) {
      for (Value input : nodes[i].inputs) {
        if (!parameters_[input.id]) continue;
        if (layers.empty() || layers.back().scope != nodes[i].scope.layer)
          layers.push_back({nodes[i].scope.layer, i, {}});
        Values& own = layers.back().weights;
        if (std::ranges::find(own, input) == own.end()) own.push_back(input);
      }
    }
    return layers;
  }

  std::map<int32_t, Value> start_gathers(const Layer& layer) {
    std::map<int32_t, Value> gathered;
    for (Value weight : layer.weights) {
      const ops::Parameter& op = *parameters_[weight.id];
      const auto& [replicas, length] = weights_.at(op.key);
      const Value share = graph_.add(ops::Parameter(op.key, Type(op.type.dtype(), {length})));
      gathered[weight.id] = graph_.add(ops::AllGather(replicas), {share});
    }
    return gathered;
  }

  Value resized(Value flat, int64_t count) {
    return graph_.type(flat).width() == count ? flat : graph_.add(ops::Resize(0, count), {flat});
  }

  Value in_shape(Value flat, const Type& type) {
    return graph_.add(ops::View(type), {resized(flat, element_count(type.shape({})))});
  }

  void start_sum(Node node, const SharedOut& weight) {
    const Type type = graph_.type(node.inputs[0]);
    const ops::ReduceScatter sum(weight.replicas);
    const Value flat =
        graph_.add(ops::View(Type(type.dtype(), {element_count(type.shape({}))})), node.inputs);
    node.inputs = {graph_.add(sum, {resized(flat, weight.length * sum.group_size())})};
    waiting_.push_back(std::move(node));
    add_sums(kSumsInFlight);
  }

  void add_sums(size_t left) {
    for (; waiting_.size() > left; waiting_.pop_front()) graph_.put_back(waiting_.front());
  }

  Graph& graph_;
  const SharedOutWeights& weights_;
  std::vector<const ops::Parameter*> parameters_;  // By value, for those that are shared out.
  std::deque<Node> waiting_;                       // Accumulations whose sums are under way.
};

}  // namespace

void gather_weights(Stage& stage, const SharedOutWeights& weights) {
  if (weights.empty()) return;
  const std::vector<Node> nodes = stage.graph.take_nodes();
  Gatherer gatherer(stage.graph, nodes, weights);
  size_t begin = 0;
  for (size_t& end : stage.ends) {
    gatherer.rewrite_pass(std::span(nodes).subspan(begin, end - begin));
    begin = std::exchange(end, stage.graph.nodes().size());
  }
  stage.graph.verify();
}

}  // namespace treadle
