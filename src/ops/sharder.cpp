#include "graph/sharder.h"

#include "batch/symbols.h"
#include "ops/collectives.h"
#include "ops/movement.h"
#include "ops/sources.h"

namespace treadle {

void Op::shard(Sharder& sharder, const Node& node) const {
  Values inputs;
  for (Value input : node.inputs) inputs.push_back(sharder.whole(input));
  sharder.replace(node, node.op, inputs, ShardState::whole);
}

Sharder::Sharder(const Graph& model, const Mesh& mesh, int rank, bool splits_context)
    : model(model),
      mesh(mesh),
      rank(rank),
      splits_context(splits_context),
      entries_(model.num_values()) {}

const SharedGroups& Sharder::groups(Axis axis) {
  SharedGroups& known = groups_[axis];
  if (!known) known = mesh.groups(axis);
  return known;
}

// Each use of a trained parameter varies anew, so that each adds to the gradient on its own.
Value Sharder::local(Value old) {
  const Entry& entry = entries_.at(old.id);
  return entry.replicas ? graph.add(ops::Vary(entry.replicas), {entry.value}) : entry.value;
}

Value Sharder::whole(Value old) {
  Entry& entry = entries_.at(old.id);
  if (entry.state == ShardState::whole) return local(old);
  if (entry.whole) return entry.whole;
  if (entry.state == ShardState::partial) {
    return entry.whole = graph.add(ops::AllReduce(groups(Axis::tp)), {entry.value});
  }
  const int64_t width = model.type(old).width();
  const Value padded = resize(local(old), 1, replica_length(width, mesh.tp));
  entry.whole = graph.add(ops::AllGather(groups(Axis::tp)), {padded});
  if (mesh.tp > 1) entry.whole = graph.add(ops::JoinColumns(mesh.tp, width), {entry.whole});
  return entry.whole;
}

Value Sharder::varying(Value old) {
  Entry& entry = entries_.at(old.id);
  if (entry.state == ShardState::columns || entry.state == ShardState::rows) return local(old);
  if (!is_floating(model.type(old).dtype())) return whole(old);
  if (!entry.varying || entry.replicas) {
    entry.varying = graph.add(ops::Vary(groups(Axis::tp)), {whole(old)});
  }
  return entry.varying;
}

void Sharder::define(Value old, Value value, ShardState state) {
  entries_.at(old.id) = {.value = value, .state = state};
}

void Sharder::define_trained(Value old, Value value, ShardState state, Axis replicas) {
  entries_.at(old.id) = {.value = value, .state = state, .replicas = groups(replicas)};
}

void Sharder::replace(const Node& node, std::shared_ptr<const Op> op, const Values& inputs,
                      ShardState state) {
  const Values outputs = graph.append(std::move(op), inputs);
  for (size_t i = 0; i < outputs.size(); ++i) define(node.outputs.at(i), outputs[i], state);
}

void Sharder::shard_alike(const Node& node, std::shared_ptr<const Op> on_shares) {
  const ShardState first = state(node.inputs[0]);
  if (first == ShardState::whole || first == ShardState::partial)
    return node.op->Op::shard(*this, node);
  if (!on_shares) on_shares = node.op;
  Values inputs;
  for (Value input : node.inputs) inputs.push_back(varying(input));
  replace(node, std::move(on_shares), inputs, first);
}

Value Sharder::resize(Value value, size_t dim, const Dim& size) {
  return graph.type(value).dim(dim) == size ? value : graph.add(ops::Resize(dim, size), {value});
}

Value Sharder::places_of(const Dim& rows) {
  Value& places = places_[rows.str()];
  if (!places) places = graph.add(ops::Input(kPlacesOf + rows.str(), Type(DType::i32, {rows})));
  return places;
}

Value Sharder::all_rows(Value value) {
  const Dim rows = graph.type(value).dim(0);
  if (mesh.cp > 1) {
    value = graph.add(ops::PlaceRows(Dim::symbol(kAll + rows.str())), {value, places_of(rows)});
  }
  value = graph.add(ops::AllReduce(groups(Axis::cp)), {value});
  return graph.add(ops::Vary(groups(Axis::cp)), {value});
}

Value Sharder::own_rows(Value value, const Dim& rows) {
  return mesh.cp > 1 ? graph.add(ops::TakeRows(), {value, places_of(rows)}) : value;
}

Value Sharder::key_rows(Value value) {
  if (!splits_context) return value;
  if (mesh.cp > 1) value = resize(value, 0, Dim::symbol(symbols::kShare));
  return graph.add(ops::AllGather(groups(Axis::cp)), {value});
}

Value Sharder::all_columns(Value old) {
  const Value own = local(old);
  Values shares(mesh.tp, graph.add(ops::Fill(graph.type(own), 0)));
  shares[index(Axis::tp)] = own;
  return graph.add(ops::AllReduce(groups(Axis::tp)), {graph.add(ops::Concat(1), shares)});
}

Value Sharder::own_columns(Value value) {
  const ops::Split split(1, std::vector<int64_t>(mesh.tp, graph.type(value).width() / mesh.tp));
  return graph.add_all(split, {graph.add(ops::Vary(groups(Axis::tp)), {value})})[index(Axis::tp)];
}

Value Sharder::over_cp(Value value) {
  return mesh.cp > 1 ? graph.add(ops::Scale(1.0 / mesh.cp), {value}) : value;
}

}  // namespace treadle
