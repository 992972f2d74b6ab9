#include "plan/priced_graph.h"

#include <cmath>

#include "ops/collectives.h"

namespace treadle {
namespace {

double flops_per_second(OpCost::Rate rate, const Hardware& hardware) {
  if (rate == OpCost::Rate::matrix) return hardware.matrix_rate;
  return rate == OpCost::Rate::attention ? hardware.attention_rate : hardware.sparse_rate;
}

// A sum of more than two terms is gathered, so that every member adds them in the same order.
bool is_gathered_sum(const ops::Collective& op, const Hardware& hardware) {
  return hardware.stages_messages && op.pattern().rounds > 1 && op.group_size() > 2;
}

// `bytes` is the larger of what a member puts in and takes out. Groups are taken to start where a
// domain does. Between domains a ring sends each byte once, over all its members' far links.
Traffic traffic_of(const ops::Collective& op, double bytes, const Hardware& hardware) {
  const Ranks& group = *std::ranges::max_element(op.groups->groups, {}, &Ranks::size);
  const int size = static_cast<int>(group.size());
  if (size == 1) return {};
  int together = std::clamp(hardware.domain / std::abs(group[1] - group[0]), 1, size);
  while (size % together != 0) --together;
  const double domains = 1.0 * size / together;

  double near = bytes * (together - 1) / together, far = bytes * (domains - 1) / size;
  if (op.pattern().is_pairwise) {
    near = bytes * (together - 1) / size;
    far = bytes * (size - together) / size;
  }
  const double rounds = is_gathered_sum(op, hardware) ? 1 : op.pattern().rounds;
  const double waiting = hardware.near.latency * std::ceil(std::log2(together)) +
                         hardware.far.latency * std::ceil(std::log2(domains));
  return {rounds * (near + far), rounds * (waiting + near / hardware.near.bytes_per_second +
                                           far / hardware.far.bytes_per_second)};
}

}  // namespace

double Cost::seconds() const {
  double sum = compute_seconds;
  for (const auto& [axis, own] : traffic) sum += own.seconds;
  return sum;
}

void Cost::add(const Cost& other, double times) {
  flops += times * other.flops;
  compute_seconds += times * other.compute_seconds;
  for (const auto& [axis, more] : other.traffic) {
    traffic[axis].bytes += times * more.bytes;
    traffic[axis].seconds += times * more.seconds;
  }
}

PricedGraph::PricedGraph(const Graph& graph, Sizes sizes, const Hardware& hardware)
    : nodes_(graph.nodes().size()), values_(graph.num_values()) {
  for (const Node& node : graph.nodes()) node.op->assume_sizes(graph.types(node.inputs), sizes);
  find_storage(graph, sizes);
  std::vector<double> released(nodes_.size() + 1);
  double held = 0;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const Node& node = graph.nodes()[i];
    for (Value output : node.outputs) {
      held += own_bytes(output);
      released[values_[output.id].last_read] += own_bytes(output);
    }
    PricedNode& priced = nodes_[i];
    priced.peak = held;
    priced.held = held -= released[i];
    const OpCost own = cost_of(graph, node, sizes);
    if (!own.runs_kernel) continue;

    priced.peak += own.scratch_bytes;
    priced.cost.flops = own.flops;
    priced.cost.compute_seconds = hardware.op_seconds +
                                  own.flops / flops_per_second(own.rate, hardware) +
                                  own.moved_bytes / hardware.memory_rate;
    if (node.as<ops::Collective>()) add_traffic(node, hardware, priced);
  }
}

OpCost PricedGraph::cost_of(const Graph& graph, const Node& node, const Sizes& sizes) const {
  if (node.op->accumulates_gradient() && values_[node.inputs[0].id].is_gradient) return {};
  Operands operands{graph.types(node.inputs), sizes};
  for (Value input : node.inputs) operands.in_bytes.push_back(values_[input.id].bytes);
  for (Value output : node.outputs) {
    operands.out_bytes.push_back(values_[output.id].readers > 0 ? values_[output.id].bytes : 0);
  }
  return node.op->cost(operands);
}

void PricedGraph::add_traffic(const Node& node, const Hardware& hardware,
                              PricedNode& priced) const {
  const ops::Collective& op = *node.as<ops::Collective>();
  const double in = bytes(node.inputs), out = bytes(node.outputs);
  const double message =
      op.pattern().is_pairwise ? values_[node.inputs[0].id].bytes : std::max(in, out);
  const bool gathers_terms = is_gathered_sum(op, hardware);
  const double size = message * (gathers_terms ? op.group_size() : 1);
  Traffic& traffic = priced.cost.traffic[op.groups->label];
  traffic = traffic_of(op, size, hardware);
  if (!hardware.stages_messages) return;
  // Operands are copied into the message, and results out of it.
  if (traffic.bytes > 0) traffic.seconds += 2 * (in + out) / hardware.memory_rate;
  // Terms wait in a message until they are summed, and several operands are copied into one.
  if (gathers_terms || (op.pattern().sums && op.pattern().rounds == 1)) priced.peak += size;
  if (node.outputs.size() > 1) priced.peak += message;
}

void PricedGraph::find_storage(const Graph& graph, const Sizes& sizes) {
  const auto read = [&](Value value, size_t at) {
    ++values_[value.id].readers;
    if (const int owner = values_[value.id].owner; owner >= 0) values_[owner].last_read = at;
  };
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const Node& node = graph.nodes()[i];
    for (Value input : node.inputs) read(input, i);
    for (Value output : node.outputs) {
      const Type type = graph.type(output);
      Storage& storage = values_[output.id];
      storage.bytes = 1.0 * dtype_bytes(type.dtype()) / block_size(type.dtype());
      for (const Dim& dim : type.dims()) storage.bytes *= dim.size(sizes);
      storage.last_read = i;
      if (node.op->output_memory() == OutputMemory::first_input) {
        storage.owner = values_[node.inputs[0].id].owner;
      } else if (node.op->output_memory() == OutputMemory::own) {
        storage.owner = output.id;
      }
    }
  }
  for (const auto& [name, value] : graph.results()) read(value, nodes_.size());
  for (const Node& node : graph.nodes()) {
    if (!node.op->accumulates_gradient()) continue;
    Storage& storage = values_[node.inputs[0].id];
    storage.is_gradient = storage.readers == 1;
    // It is read and written, in fp32.
    if (storage.is_gradient)
      storage.bytes *= 2.0 * sizeof(float) / dtype_bytes(graph.type(node.inputs[0]).dtype());
  }
}

double PricedGraph::own_bytes(Value value) const {
  const Storage& storage = values_[value.id];
  const bool owns = storage.owner == value.id && storage.readers > 0 && !storage.is_gradient;
  return owns ? storage.bytes : 0;
}

double PricedGraph::bytes(const Values& values) const {
  double sum = 0;
  for (Value value : values) sum += values_[value.id].bytes;
  return sum;
}

Cost PricedGraph::cost(size_t begin, size_t end) const {
  Cost sum;
  for (size_t i = begin; i < end; ++i) sum.add(nodes_[i].cost);
  return sum;
}

double PricedGraph::peak_bytes(size_t begin, size_t end) const {
  double peak = held_bytes(begin);
  for (size_t i = begin; i < end; ++i) peak = std::max(peak, nodes_[i].peak);
  return peak;
}

}  // namespace treadle
