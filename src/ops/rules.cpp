#include "ops/rules.h"

#include "base/error.h"

namespace treadle::ops {

void require(bool holds, const Op& op, const Types& in, std::string_view rule) {
  if (holds) return;
  std::string given;
  for (const Type& type : in) given += (given.empty() ? "" : ", ") + type.str();
  throw GraphError("{}: {}, but got ({})", op.name(), rule, given);
}

void require_inputs(const Op& op, const Types& in, size_t least, size_t most) {
  require(in.size() >= least && in.size() <= most, op, in, "takes another number of inputs");
}

std::pair<Values, ShardState> shard_product(Sharder& s, const Node& node) {
  const Value x = node.inputs[0], w = node.inputs[1];
  if (s.state(w) == ShardState::whole) return {{s.whole(x), s.whole(w)}, ShardState::whole};
  if ((s.state(w) == ShardState::columns) != (s.state(x) == ShardState::columns)) {
    throw GraphError("{}: its input and its weight are divided differently", node.op->name());
  }
  return {{s.varying(x), s.local(w)},
          s.state(w) == ShardState::rows ? ShardState::columns : ShardState::partial};
}

std::string number_text(double value) { return fmt::format("{}", static_cast<float>(value)); }

}  // namespace treadle::ops
