#include "passes/combine_collectives.h"

#include <deque>

#include "ops/collectives.h"

namespace treadle {
namespace {

class Combiner {
 public:
  Combiner(Graph& graph, int64_t bucket_bytes)
      : graph_(graph), bucket_bytes_(bucket_bytes), defined_(graph.num_values()) {}

  void take(Node node) {
    if (!std::ranges::all_of(node.inputs, [&](Value input) { return defined_[input.id]; })) {
      return waiting_.push_back(std::move(node));
    }
    if (!can_join(node)) return emit(std::move(node));
    auto bucket =
        std::ranges::find_if(buckets_, [&](const Bucket& b) { return alike(b.node, node); });
    if (bucket == buckets_.end())
      bucket = buckets_.insert(bucket, Bucket{{node.op, {}, {}, node.scope}});
    bucket->node.inputs.push_back(node.inputs[0]);
    bucket->node.outputs.push_back(node.outputs[0]);
    bucket->bytes += std::max(bytes(node.inputs[0]), bytes(node.outputs[0]));
    if (bucket->bytes >= bucket_bytes_) close(bucket);
  }

  void finish() {
    while (!buckets_.empty() || !in_flight_.empty()) {
      if (buckets_.empty()) {
        land({});
      } else {
        close(buckets_.begin());
      }
    }
  }

 private:
  struct Bucket {
    Node node;
    int64_t bytes = 0;
  };

  bool can_join(const Node& node) const {
    if (!node.as<ops::Collective>() || node.as<ops::AllToAll>() || node.inputs.size() != 1)
      return false;
    return std::ranges::all_of(graph_.type(node.inputs[0]).dims(), &Dim::is_fixed);
  }

  bool alike(const Node& a, const Node& b) const {
    return a.op->name() == b.op->name() &&
           *a.as<ops::Collective>()->groups == *b.as<ops::Collective>()->groups &&
           graph_.type(a.inputs[0]).dtype() == graph_.type(b.inputs[0]).dtype();
  }

  int64_t bytes(Value value) const {
    const Type type = graph_.type(value);
    return byte_size(type.dtype(), element_count(type.shape({})));
  }

  void emit(Node node) {
    for (Value output : node.outputs) defined_[output.id] = true;
    graph_.put_back(std::move(node));
  }

  void close(const std::deque<Bucket>::iterator& bucket) {
    Values outputs = bucket->node.outputs;
    graph_.put_back(std::move(bucket->node));
    buckets_.erase(bucket);
    land(std::move(outputs));
  }

  // Lets the readers of the bucket in flight run, now that the next one has set out.
  void land(Values next) {
    for (Value output : std::exchange(in_flight_, std::move(next))) defined_[output.id] = true;
    for (Node& node : std::exchange(waiting_, {})) take(std::move(node));
  }

  Graph& graph_;
  int64_t bucket_bytes_;
  std::vector<bool> defined_;
  std::deque<Bucket> buckets_;
  Values in_flight_;
  std::vector<Node> waiting_;
};

}  // namespace

bool combine_collectives(Graph& graph, int64_t bucket_bytes) {
  std::vector<Node> nodes = graph.take_nodes();
  Combiner combiner(graph, bucket_bytes);
  for (Node& node : nodes) combiner.take(std::move(node));
  combiner.finish();
  graph.verify();
  return graph.nodes().size() != nodes.size();
}

}  // namespace treadle
