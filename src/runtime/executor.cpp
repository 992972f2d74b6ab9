#include "runtime/executor.h"

#include <c10/core/DeviceGuard.h>

#include "ops/sources.h"

namespace treadle {
namespace {

const Tensor& lookup(const TensorMap& tensors, const std::string& key, const Node& node) {
  const auto found = tensors.find(key);
  if (found == tensors.end()) throw GraphError("{}: nothing is bound to {}", node.op->name(), key);
  return found->second;
}

void give(const Tensor& tensor, OutputSlot& slot, std::string_view what) {
  if (tensor.sizes() != at::IntArrayRef(slot.shape) || tensor.scalar_type() != slot.dtype ||
      !tensor.is_contiguous()) {
    throw GraphError("the tensor for {} is not a contiguous {} of {}", what, to_string(slot.shape),
                     c10::toString(slot.dtype));
  }
  slot.tensor = tensor;
}

bool has_kernel(const Node& node) {
  return !node.as<ops::Input>() && !node.as<ops::Collective>() && !node.as<ops::Receive>() &&
         !node.as<ops::Send>() && !node.as<ops::BindSize>();
}

}  // namespace

const Tensor& Frame::value(Value value) {
  if (values_[value.id].defined()) return values_[value.id];
  if (parameters_[value.id].defined()) return parameters_[value.id];
  const auto bringing = std::ranges::find_if(in_flight_, [&](const InFlight& collective) {
    return std::ranges::count(collective.node->outputs, value) > 0;
  });
  if (bringing == in_flight_.end()) throw GraphError("%{} has not been computed", value.id);
  std::vector<Tensor> outputs = bringing->arrival();
  for (size_t i = 0; i < outputs.size(); ++i) {
    values_[bringing->node->outputs[i].id] = std::move(outputs[i]);
  }
  in_flight_.erase(bringing);
  return values_[value.id];
}

Executor::Executor(Graph graph, const Backend& backend, const Bindings& bindings, World world)
    : graph_(std::make_shared<const Graph>(std::move(graph))),
      backend_(&backend),
      world_(std::move(world)),
      parameters_(graph_->num_values()) {
  constexpr int kResult = -1;
  std::vector<std::vector<int>> users(graph_->num_values());
  for (const Node& node : graph_->nodes()) {
    for (Value input : node.inputs) users[input.id].push_back(static_cast<int>(steps_.size()));
    Step& step = steps_.emplace_back(Step{.node = &node});
    if (const auto* parameter = node.as<ops::Parameter>()) {
      OutputSlot slot{tensor_shape(parameter->type), scalar_type(parameter->type.dtype())};
      give(lookup(bindings.parameters, parameter->key, node), slot, parameter->key);
      parameters_[node.outputs[0].id] = slot.tensor;
      step.is_parameter = true;
    } else if (const auto* sink = node.as<ops::Sink>()) {
      step.sink = lookup(bindings.sinks, sink->key, node);
    } else if (has_kernel(node)) {
      step.kernel = backend.find(node.op->name());
      step.window = node.op->layer_state(graph_->types(node.inputs)).window;
    }
  }
  for (const auto& [name, value] : graph_->results()) users[value.id].push_back(kResult);

  for (Step& step : steps_) {
    for (Value value : step.node->outputs) {
      const std::vector<int>& uses = users[value.id];
      step.types.push_back(graph_->type(value));
      OutputSlot& slot = step.outputs.emplace_back();
      slot.dtype = scalar_type(step.types.back().dtype());
      slot.wanted = !uses.empty();
      if (uses.empty() || uses.back() == kResult) continue;
      Step& last_user = steps_[uses.back()];
      last_user.last_uses.push_back(value);
      if (uses.size() == 1 && last_user.node->as<ops::AccumulateGrad>()) slot.sink = last_user.sink;
    }
  }
}

void Executor::serve(const Step& step, std::span<const Tensor> in, std::span<OutputSlot> out,
                     Frame& frame) const {
  const Node& node = *step.node;
  if (const auto* input = node.as<ops::Input>()) {
    give(to_device(lookup(frame.feed_->inputs, input->key, node), device()), out[0], input->key);
  } else if (const auto* accumulate = node.as<ops::AccumulateGrad>()) {
    // A kernel that took the gradient buffer as its accumulator has already added to it.
    if (!in[0].is_same(step.sink)) step.sink.add_(in[0]);
    if (frame.on_gradient) frame.on_gradient(accumulate->key);
  } else if (node.as<ops::Store>()) {
    if (in[0].data_ptr() != step.sink.data_ptr())
      step.sink.copy_(in[0].narrow(0, 0, step.sink.numel()));
  } else if (const auto* bind = node.as<ops::BindSize>()) {
    frame.sizes_[bind->symbol] = to_host(in[0]).sum().item<int64_t>();
    out[0].tensor = in[0];
  } else if (node.as<ops::Send>()) {
    frame.mail.assign(in.begin(), in.end());
  } else {
    const std::vector<Tensor> mail = std::exchange(frame.mail, {});
    for (size_t i = 0; i < out.size(); ++i) give(mail.at(i), out[i], "a stage's boundary");
  }
}

void Executor::run_step(const Step& step, Frame& frame) const {
  const Node& node = *step.node;
  c10::SmallVector<Tensor, 8> in;
  for (Value input : node.inputs) in.push_back(frame.value(input));
  for (Value value : step.last_uses) frame.values_[value.id].reset();
  c10::SmallVector<OutputSlot, 4> out(step.outputs.begin(), step.outputs.end());
  for (size_t i = 0; i < out.size(); ++i) out[i].shape = tensor_shape(step.types[i], frame.sizes_);

  if (step.kernel.run) {
    step.kernel({*node.op, *backend_, *arena_, frame.feed_->layout_for(step.window), in, out,
                 frame.layout_caches_[step.window]});
  } else if (const auto* op = node.as<ops::Collective>()) {
    return frame.in_flight_.push_back({&node, start_collective(*op, in, out, world_, *arena_)});
  } else {
    serve(step, in, out, frame);
  }
  for (size_t i = 0; i < out.size(); ++i) {
    if (!out[i].wanted) continue;
    if (!out[i].tensor.defined()) throw GraphError("{} gave no output {}", node.op->name(), i);
    frame.values_[node.outputs[i].id] = std::move(out[i].tensor);
  }
}

Frame Executor::start(const Feed& feed) const {
  Frame frame;
  frame.feed_ = &feed;
  frame.parameters_ = parameters_;
  frame.sizes_ = feed.sizes;
  frame.values_.resize(graph_->num_values());
  for (const auto& entry : feed.key_tables) {
    frame.layout_caches_[entry.first].get<KeyTable>([&] { return entry.second; });
  }
  return frame;
}

void Executor::run_until(Frame& frame, size_t end, const std::atomic<bool>* cancel) const {
  const c10::DeviceGuard guard(device());
  for (; frame.next_ < end; ++frame.next_) {
    if (cancel && cancel->load(std::memory_order_relaxed)) throw Cancelled();
    const Step& step = steps_.at(frame.next_);
    if (!step.is_parameter) run_step(step, frame);
  }
}

TensorMap Executor::results(Frame& frame) const {
  TensorMap results;
  for (const auto& [name, value] : graph_->results()) results[name] = frame.value(value);
  return results;
}

TensorMap Executor::run(const Feed& feed, const std::atomic<bool>* cancel) const {
  Frame frame = start(feed);
  run_until(frame, steps_.size(), cancel);
  return results(frame);
}

}  // namespace treadle
