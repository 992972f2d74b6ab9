#include "graph/graph.h"

#include "base/error.h"

namespace treadle {
namespace {

std::string label(Value value) { return "%" + std::to_string(value.id); }

}  // namespace

OpCost Op::cost(const Operands& operands) const {
  OpCost cost{.flops = flops(operands.in, operands.sizes)};
  if (output_memory() == OutputMemory::first_input) return cost;
  for (double bytes : operands.in_bytes) cost.moved_bytes += bytes;
  for (double bytes : operands.out_bytes) cost.moved_bytes += bytes;
  return cost;
}

Values Op::backward(Graph&, const Node&, const Values&) const {
  throw GraphError("{} has no backward rule", name());
}

Types Graph::types(const Values& values) const {
  Types result;
  for (Value value : values) result.push_back(type(value));
  return result;
}

Values Graph::append(std::shared_ptr<const Op> op, const Values& inputs) {
  for (Value input : inputs) {
    if (!input) throw GraphError("{}: an input is missing", op->name());
  }
  Values outputs;
  for (Type& type : op->infer(types(inputs))) {
    outputs.push_back({static_cast<int32_t>(types_.size())});
    types_.push_back(std::move(type));
  }
  nodes_.push_back({std::move(op), inputs, outputs, scope});
  return outputs;
}

void Graph::verify() const {
  std::vector<bool> defined(types_.size());
  for (const Node& node : nodes_) {
    for (Value input : node.inputs) {
      if (!defined.at(input.id)) {
        throw GraphError("{} reads {} before it is defined", node.op->name(), label(input));
      }
    }
    if (node.op->infer(types(node.inputs)) != types(node.outputs)) {
      throw GraphError("{}: its outputs do not have the types that it infers", node.op->name());
    }
    for (Value output : node.outputs) {
      if (defined.at(output.id)) throw GraphError("{} is defined twice", label(output));
      defined[output.id] = true;
    }
  }
  for (const auto& [name, value] : results_) {
    if (!defined.at(value.id)) throw GraphError("the result {} is never defined", name);
  }
}

std::string Graph::str() const {
  std::string text;
  for (const Node& node : nodes_) {
    for (Value output : node.outputs) {
      text += label(output) + ": " + type(output).str();
      text += output == node.outputs.back() ? " = " : ", ";
    }
    text += node.op->name();
    if (const std::string settings = node.op->attributes(); !settings.empty()) {
      text += "{" + settings + "}";
    }
    text += "(";
    for (size_t i = 0; i < node.inputs.size(); ++i) text += (i ? ", " : "") + label(node.inputs[i]);
    text += ")\n";
  }
  for (const auto& [name, value] : results_) text += "return " + name + " = " + label(value) + "\n";
  return text;
}

}  // namespace treadle
