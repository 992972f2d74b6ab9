#include "runtime/runner.h"

#include "passes/fuse_linears.h"
#include "passes/fuse_neighbours.h"
#include "schedule/checker.h"

namespace treadle {
namespace {

constexpr size_t kSendsAhead = 2;

int index_of(Pass pass) { return static_cast<int>(pass); }
int next_stage(const Action& action) {
  return action.stage + (action.pass == Pass::forward ? 1 : -1);
}

}  // namespace

class Runner::Run {
 public:
  Run(const Runner& runner, std::span<const Feed* const> feeds, const RunHooks& hooks)
      : runner_(runner),
        placement_(*runner.context_.placement),
        device_(runner.context_.backend->device()),
        feeds_(feeds),
        hooks_(hooks) {}

  void take(const Actions& actions) {
    open_links(actions);
    for (const Action& action : actions) {
      switch (action.kind) {
        case ActionKind::compute: compute(action); break;
        case ActionKind::receive:
          awaited_[key_of(action, action.stage)] = {action.peer, links_.at(action.peer).receive()};
          break;
        case ActionKind::send: send(action); break;
      }
    }
    for (auto& [peer, link] : links_) link.finish();
    for (auto& [micro_batch, results] : unread_)
      hooks_.on_results(micro_batch, on_host(std::move(results)));
    const std::vector<double> times = clock_.finish();
    for (auto [span, begin, end] : spans_) {
      span.begin = times[begin];
      span.end = times[end];
      hooks_.spans->push_back(span);
    }
  }

 private:
  // Of what a stage takes in for a pass.
  using Key = std::tuple<Pass, int, int>;
  static Key key_of(const Action& action, int stage) {
    return {action.pass, stage, action.micro_batch};
  }

  void open_links(const Actions& actions) {
    std::map<int, std::vector<Header>> headers;
    for (const Action& action : actions) {
      if (action.kind == ActionKind::compute) continue;
      const bool sends = action.kind == ActionKind::send;
      const OwnStage& stage = runner_.stages_.at(action.stage);
      Header header{action.pass, sends ? next_stage(action) : action.stage, action.micro_batch};
      for (const Type& type : (sends ? stage.sent : stage.received)[index_of(action.pass)]) {
        header.tensors.emplace_back(type.dtype(), type.shape(feeds_[action.micro_batch]->sizes));
      }
      headers[action.peer].push_back(std::move(header));
    }
    for (auto& [peer, own] : headers) {
      links_.try_emplace(peer, placement_.world, runner_.pipeline_, runner_.pipeline_[peer],
                         std::move(own), device_);
    }
    PipelineLink::agree(links_);
  }

  void send(const Action& action) {
    PipelineLink& link = links_.at(action.peer);
    link.send(mail_.extract(key_of(action, next_stage(action))).mapped());
    // Nothing comes back to free it. But neither does the peer need more from this rank to go on.
    if (!runner_.trains_ && runner_.stages_.size() == 1) link.keep_at_most(kSendsAhead);
  }

  size_t mark() { return hooks_.spans ? clock_.mark() : 0; }
  void record(PassSpan::Kind kind, const Action& action, size_t begin) {
    if (!hooks_.spans) return;
    spans_.emplace_back(PassSpan{kind, placement_.rank, action.stage, action.micro_batch}, begin,
                        mark());
  }

  void deliver(int micro_batch, TensorMap results) {
    if (device_.is_cpu()) return hooks_.on_results(micro_batch, results);
    unread_.emplace_back(micro_batch, std::move(results));
  }

  std::vector<Tensor> inputs_of(const Action& action) {
    const Key key = key_of(action, action.stage);
    if (auto local = mail_.extract(key)) return std::move(local.mapped());
    const auto awaited = awaited_.extract(key);
    if (!awaited) return {};
    const size_t begin = mark();
    std::vector<Tensor> tensors = links_.at(awaited.mapped().first).take(awaited.mapped().second);
    record(PassSpan::Kind::wait, action, begin);
    return tensors;
  }

  void compute(const Action& action) {
    const OwnStage& stage = runner_.stages_.at(action.stage);
    const Pipeline& pipeline = placement_.partition.pipeline();
    const std::pair place(action.stage, action.micro_batch);
    Frame& frame = frames_[place];
    if (action.pass == Pass::forward) {
      frame = stage.executor.start(*feeds_[action.micro_batch]);
      if (action.micro_batch + 1 == std::ssize(feeds_)) frame.on_gradient = hooks_.on_last_gradient;
    }
    frame.mail = inputs_of(action);

    const size_t begin = mark();
    stage.executor.run_until(frame, stage.ends[index_of(action.pass)], runner_.context_.cancel);
    if (action.pass == Pass::forward) deliver(action.micro_batch, stage.executor.results(frame));
    if (const int to = next_stage(action);
        action.pass != Pass::weights && to >= 0 && to < pipeline.stages()) {
      mail_[key_of(action, to)] = std::exchange(frame.mail, {});
    }
    const Pass last = pipeline.splits_backward() ? Pass::weights : Pass::backward;
    if (!runner_.trains_ || action.pass == last) frames_.erase(place);
    record(static_cast<PassSpan::Kind>(action.pass), action, begin);
  }

  const Runner& runner_;
  const RankPlacement& placement_;
  Device device_;
  std::span<const Feed* const> feeds_;
  const RunHooks& hooks_;
  DeviceClock clock_{device_};
  std::vector<std::tuple<PassSpan, size_t, size_t>> spans_;  // With the clock's marks.
  std::vector<std::pair<int, TensorMap>> unread_;
  std::map<int, PipelineLink> links_;  // By the peer's place in the pipeline.
  std::map<std::pair<int, int>, Frame> frames_;
  std::map<Key, std::vector<Tensor>> mail_;
  std::map<Key, std::pair<int, size_t>> awaited_;  // The link, and the message's number on it.
};

Runner::Runner(std::vector<Stage> stages, RunContext context, const TensorMap* gradients)
    : context_(std::move(context)),
      trains_(gradients),
      pipeline_(context_.placement->group(Axis::pp)) {
  const Bindings bindings{*context_.weights, gradients ? *gradients : TensorMap()};
  for (Stage& stage : stages) {
    fuse_linears(stage);
    if (context_.backend->has_cuda_kernels()) fuse_row_ops(stage);
    fuse_epilogues(stage);
    std::array<Types, 2> received, sent;
    for (Pass pass : {Pass::forward, Pass::backward}) {
      received[index_of(pass)] = stage.graph.types(stage.received(pass));
      sent[index_of(pass)] = stage.graph.types(stage.sent(pass));
    }
    Executor executor(std::move(stage.graph), *context_.backend, bindings,
                      context_.placement->world);
    stages_.emplace(stage.index, OwnStage{std::move(executor), stage.ends, received, sent});
  }
}

const Actions& Runner::actions(int micro_batches) {
  if (last_actions_.first != micro_batches) {
    const RankPlacement& placement = *context_.placement;
    const Pipeline& pipeline = placement.partition.pipeline();
    std::vector<Actions> lists =
        (trains_ ? training_actions : forward_actions)(pipeline, micro_batches);
    check_actions(pipeline, lists, micro_batches,
                  trains_ ? StepKind::training : StepKind::forward_only);
    last_actions_ = {micro_batches, std::move(lists[placement.index(Axis::pp)])};
  }
  return last_actions_.second;
}

void Runner::run(std::span<const Feed* const> feeds, const RunHooks& hooks) {
  context_.before_run();
  Run(*this, feeds, hooks).take(actions(static_cast<int>(feeds.size())));
}

void Runner::run(std::span<const RankBatch> batches, const RunHooks& hooks) {
  std::vector<const Feed*> feeds;
  for (const RankBatch& batch : batches) feeds.push_back(&batch.feed);
  run(feeds, hooks);
}

const Executor* Runner::lone_executor() const {
  if (pipeline_.size() > 1 || stages_.size() > 1) return nullptr;
  const Executor& executor = stages_.begin()->second.executor;
  const auto communicates = [](const Node& node) { return node.as<ops::Collective>() != nullptr; };
  return std::ranges::any_of(executor.graph().nodes(), communicates) ? nullptr : &executor;
}

std::vector<RankBatch> pack_batches(const RankPlacement& placement,
                                    std::span<const Sequence> sequences,
                                    const PackOptions& options) {
  const Mesh& mesh = placement.mesh();
  const PackLayout layout{mesh.dp, placement.index(Axis::dp), mesh.pp,
                          placement.partition.token_costs()};
  std::vector<RankBatch> batches;
  for (MicroBatch& batch : pack(sequences, options, layout)) {
    batches.emplace_back(std::move(batch), mesh, placement.rank);
  }
  return batches;
}

}  // namespace treadle
