#include "plan/priced_graph.h"

#include <cmath>

#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/head.h"
#include "ops/latent_attention.h"
#include "ops/sources.h"

namespace treadle {
namespace {

// Its output is its first input's memory.
bool is_view(const Node& node) {
  return node.as<ops::View>() || node.as<ops::Keys>() || node.as<ops::StopGradient>() ||
         node.as<ops::BindSize>() || node.as<ops::CacheWrite>();
}

bool runs_no_kernel(const Node& node) {
  return node.as<ops::Source>() || node.as<ops::Receive>() || node.as<ops::Send>();
}

double rate_of(const Node& node, const Hardware& hardware) {
  const size_t inputs = node.inputs.size();
  if ((node.as<ops::LatentAttention>() && inputs == 3) ||
      (node.as<ops::LatentAttentionGrad>() && inputs == 6) ||
      (node.as<ops::IndexerLoss>() && inputs == 7)) {
    return hardware.sparse_rate;
  }
  const bool attends = node.as<ops::AttentionBase>() || node.as<ops::LatentAttentionBase>() ||
                       node.as<ops::IndexerBase>();
  return attends ? hardware.attention_rate : hardware.matrix_rate;
}

// What the head does besides its inputs and outputs, which never hold all the logits.
struct Logits {
  double chunk_bytes = 0;
  double moved_bytes = 0;
  double repeated_flops = 0;
};

Logits logits_of(const Node& node, const Types& in, const Sizes& sizes) {
  const bool is_backward = node.as<ops::LogProbHeadGrad>();
  if (!is_backward && !node.as<ops::LogProbHead>()) return {};
  const Shape h = in[is_backward].shape(sizes), w = in[is_backward + 1].shape(sizes);
  const double row_bytes = 1.0 * sizeof(float) * w[0];
  const int64_t repeated = is_backward ? h[0] - in[6].dim(0).size(sizes) : 0;
  return {std::min(h[0], node.as<ops::HeadBase>()->chunk_rows) * row_bytes, 3 * h[0] * row_bytes,
          2.0 * repeated * element_count(w)};
}

// A sum of more than two terms is gathered, so that every member adds them in the same order.
bool is_gathered_sum(const ops::Collective& op, const Hardware& hardware) {
  return hardware.stages_messages && dynamic_cast<const ops::AllReduce*>(&op) &&
         op.group_size() > 2;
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
  if (dynamic_cast<const ops::AllToAll*>(&op)) {
    near = bytes * (together - 1) / size;
    far = bytes * (size - together) / size;
  }
  const double rounds =
      dynamic_cast<const ops::AllReduce*>(&op) && !is_gathered_sum(op, hardware) ? 2 : 1;
  const double waiting = hardware.near.latency * std::ceil(std::log2(together)) +
                         hardware.far.latency * std::ceil(std::log2(domains));
  return {rounds * (near + far), rounds * (waiting + near / hardware.near.bytes_per_second +
                                           far / hardware.far.bytes_per_second)};
}

// Gives each symbol that a dispatch binds the rows that the rank sends.
void bind_routed_rows(const Graph& graph, Sizes& sizes) {
  for (const Node& node : graph.nodes()) {
    const auto* exchange = node.as<ops::AllToAll>();
    if (!exchange || node.inputs.size() != 3) continue;
    sizes.try_emplace(exchange->rows.str(), graph.type(node.inputs[0]).dim(0).size(sizes));
  }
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
  bind_routed_rows(graph, sizes);
  find_storage(graph, sizes);
  std::vector<double> released(nodes_.size() + 1);
  double held = 0;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const Node& node = graph.nodes()[i];
    for (Value output : node.outputs) {
      held += own_bytes(output);
      released[values_[output.id].last_read] += own_bytes(output);
    }
    Cost& cost = nodes_[i].cost;
    nodes_[i].peak = held;
    nodes_[i].held = held -= released[i];
    if (runs_no_kernel(node)) continue;

    const Types in = graph.types(node.inputs);
    const Logits logits = logits_of(node, in, sizes);
    nodes_[i].peak += logits.chunk_bytes;
    cost.flops = node.op->flops(in, sizes) + logits.repeated_flops;
    if (node.as<ops::LogProbHeadGrad>() && values_[node.outputs[1].id].readers == 0) {
      cost.flops -= node.op->flops(in, sizes) / 2;  // The head is frozen.
    }
    cost.compute_seconds =
        hardware.op_seconds + cost.flops / rate_of(node, hardware) +
        (bytes_moved(node, in, sizes) + logits.moved_bytes) / hardware.memory_rate;
    if (const auto* collective = node.as<ops::Collective>()) {
      const bool gathers_terms = is_gathered_sum(*collective, hardware);
      const double size = message_bytes(node) * (gathers_terms ? collective->group_size() : 1);
      Traffic& traffic = cost.traffic[collective->groups->label];
      traffic = traffic_of(*collective, size, hardware);
      if (hardware.stages_messages) {
        // Operands are copied into the message, and results out of it.
        if (traffic.bytes > 0) {
          traffic.seconds += 2 * (bytes(node.inputs) + bytes(node.outputs)) / hardware.memory_rate;
        }
        // Terms wait in a message until they are summed, and several operands are copied into one.
        if (gathers_terms || node.as<ops::ReduceScatter>()) nodes_[i].peak += size;
        if (node.outputs.size() > 1) nodes_[i].peak += message_bytes(node);
      }
    }
  }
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
      storage.bytes = dtype_bytes(type.dtype());
      for (const Dim& dim : type.dims()) storage.bytes *= dim.size(sizes);
      storage.last_read = i;
      if (is_view(node)) {
        storage.owner = values_[node.inputs[0].id].owner;
      } else if (!node.as<ops::Source>()) {
        storage.owner = output.id;
      }
    }
  }
  for (const auto& [name, value] : graph.results()) read(value, nodes_.size());
  for (const Node& node : graph.nodes()) {
    if (!node.as<ops::AccumulateGrad>()) continue;
    Storage& storage = values_[node.inputs[0].id];
    storage.is_gradient = storage.readers == 1;
    // It is read and written, in fp32.
    if (storage.is_gradient)
      storage.bytes *= 2.0 * sizeof(float) / dtype_bytes(graph.type(node.inputs[0]).dtype());
  }
}

double PricedGraph::bytes_moved(const Node& node, const Types& in, const Sizes& sizes) const {
  const auto size = [&](Value value) { return values_[value.id].bytes; };
  if (node.as<ops::CacheWrite>()) return 2 * size(node.inputs[1]);
  if (is_view(node)) return 0;
  if (node.as<ops::AccumulateGrad>()) {
    return values_[node.inputs[0].id].is_gradient ? 0 : 3 * size(node.inputs[0]);
  }
  if (node.as<ops::Gather>()) return 2 * size(node.outputs[0]);
  if (node.as<ops::ScatterAdd>()) return 3 * size(node.inputs[0]);
  double moved = bytes(node.inputs);
  for (Value output : node.outputs) moved += values_[output.id].readers > 0 ? size(output) : 0;
  if (node.as<ops::GroupedLinear>()) {
    // An expert that no row reaches is not read.
    const double experts = in[1].dim(0).size(), rows = in[0].dim(0).size(sizes);
    moved -= size(node.inputs[1]) * std::pow(1 - 1 / experts, rows);
  }
  return moved;
}

double PricedGraph::message_bytes(const Node& node) const {
  if (node.as<ops::AllToAll>()) return values_[node.inputs[0].id].bytes;
  return std::max(bytes(node.inputs), bytes(node.outputs));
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
