// A graph's time and memory on one device, for one batch.
//
// A node takes the time of the arithmetic and the memory traffic that its op's `cost` gives.
// A collective takes that of its links, and nothing runs beside it. A value
// is held from its node to its last reader, as the executor holds it.
#pragma once

#include "graph/graph.h"
#include "plan/hardware.h"

namespace treadle {

struct Traffic {
  double bytes = 0;  // That one rank sends.
  double seconds = 0;
};

struct Cost {
  double flops = 0;
  double compute_seconds = 0;
  std::map<std::string, Traffic> traffic;  // By mesh axis.

  double seconds() const;
  void add(const Cost& other, double times = 1);
};

class PricedGraph {
 public:
  PricedGraph(const Graph& graph, Sizes sizes, const Hardware& hardware);

  size_t size() const { return nodes_.size(); }
  const Cost& cost(size_t node) const { return nodes_[node].cost; }
  // Of the nodes from `begin` up to `end`.
  Cost cost(size_t begin, size_t end) const;
  double peak_bytes(size_t begin, size_t end) const;
  // What is held once the nodes before `end` have run.
  double held_bytes(size_t end) const { return end == 0 ? 0 : nodes_[end - 1].held; }
  // 0 for a value that takes no memory of its own, such as a parameter or a view.
  double own_bytes(Value value) const;
  double bytes(const Values& values) const;

 private:
  struct PricedNode {
    Cost cost;
    double peak = 0;
    double held = 0;
  };
  struct Storage {
    double bytes = 0;
    int owner = -1;  // The value whose memory it lies in; -1 if it lies outside the run.
    int readers = 0;
    size_t last_read = 0;
    bool is_gradient = false;  // Its kernel adds it straight into a parameter's gradient.
  };

  void find_storage(const Graph& graph, const Sizes& sizes);
  OpCost cost_of(const Graph& graph, const Node& node, const Sizes& sizes) const;
  void add_traffic(const Node& node, const Hardware& hardware, PricedNode& priced) const;

  std::vector<PricedNode> nodes_;
  std::vector<Storage> values_;
};

}  // namespace treadle
