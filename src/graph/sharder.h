// What the ops' sharding rules use to write one rank's graph.
#pragma once

#include "graph/graph.h"
#include "graph/shard_spec.h"

namespace treadle {

// What a rank has of a value, as against the other ranks of its tp group.
enum class ShardState {
  whole,
  columns,  // Its share of the last dimension.
  rows,     // Its share of the one before, in a weight.
  partial,  // A term: the value is the sum over the group.
};

// Writes one rank's graph from the model's. Arguments named `old` are values of the model's graph;
// what is returned belongs to the rank's. Collectives are written whatever the mesh, and the local
// steps around them only where they do something.
class Sharder {
 public:
  // Without `splits_context`, the ranks of a cp group work on separate forests.
  Sharder(const Graph& model, const Mesh& mesh, int rank, bool splits_context);

  const Graph& model;
  const Mesh mesh;
  const int rank;
  const bool splits_context;
  Graph graph;

  int index(Axis axis) const { return mesh.index(axis, rank); }
  const SharedGroups& groups(Axis axis);

  ShardState state(Value old) const { return entries_.at(old.id).state; }
  // In its shard state.
  Value local(Value old);
  // Summed or gathered over tp, if need be.
  Value whole(Value old);
  // For work that differs among the tp ranks: a share stays, and anything else is made whole.
  Value varying(Value old);

  void define(Value old, Value value, ShardState state);
  // `replicas` see other tokens, so its gradient is summed over them.
  void define_trained(Value old, Value value, ShardState state, Axis replicas);
  // Appends `op` in the node's place.
  void replace(const Node& node, std::shared_ptr<const Op> op, const Values& inputs,
               ShardState state);
  // The rule of an op that treats each head or channel alike: it keeps its first input's shares.
  // On shares it becomes `on_shares`, if that is given.
  void shard_alike(const Node& node, std::shared_ptr<const Op> on_shares = nullptr);

  // Pads with zeros or cuts.
  Value resize(Value value, size_t dim, const Dim& size);
  // A value with a row for each of this rank's tokens or targets, with those of its whole cp group.
  // Every member gets the rows, so what follows from them must be divided by cp.
  Value all_rows(Value value);
  Value own_rows(Value value, const Dim& rows);
  Value over_cp(Value value);
  // A rank has some of the forest's queries, and needs all of its keys: these are the rows that an
  // AttentionLayout counts.
  Value key_rows(Value value);
  // A value in columns, made whole in a way that gradients pass; and the way back.
  Value all_columns(Value old);
  Value own_columns(Value value);

  // What the rule of one node leaves for that of a later one.
  Values& notes(Value old) { return entries_.at(old.id).notes; }

 private:
  struct Entry {
    Value value, whole, varying;
    ShardState state = ShardState::whole;
    SharedGroups replicas;
    Values notes;
  };

  Value places_of(const Dim& rows);

  std::vector<Entry> entries_;
  std::map<Axis, SharedGroups> groups_;
  std::map<std::string, Value> places_;
};

}  // namespace treadle
