// The transfers between one rank of a pipeline and its neighbours, during one run of a schedule.
//
// Shapes differ from one micro-batch to the next, but every rank works them out from its own copy
// of the batch. So no transfer waits for a shape. Instead the two ends of a link compare, once and
// before anything is allocated, the headers of all that will cross it. Headers stay on
// the host.
#pragma once

#include "backends/arena.h"
#include "distributed/world.h"
#include "schedule/actions.h"

namespace treadle {

// Describes one message.
struct Header {
  Pass pass = Pass::forward;
  int stage = 0;  // The one that receives it.
  int micro_batch = 0;
  std::vector<std::pair<DType, Shape>> tensors;

  // Such as "the activations for stage 1, micro-batch 3".
  std::string subject() const;
  // With the types, as one line.
  std::string str() const;
};

class PipelineLink {
 public:
  // `headers` are those of both directions, in the order of posting.
  PipelineLink(const World& world, const Ranks& pipeline, int peer, std::vector<Header> headers,
               Device device);

  // Throws CommunicationError, naming the first difference, unless each peer expects the same.
  static void agree(std::map<int, PipelineLink>& links);

  // Each posts the next message, and returns at once.
  void send(const std::vector<Tensor>& tensors);
  size_t receive();
  // Waits for the message whose number `receive` gave.
  std::vector<Tensor> take(size_t number);
  // Waits until at most `count` of the messages posted are under way.
  void keep_at_most(size_t count) { wait_for(posted_.size() - std::min(count, posted_.size())); }
  void finish() { wait_for(headers_.size()); }

 private:
  struct Posted {
    Transfer transfer;
    Tensor received;
  };

  void wait_for(size_t count);
  void compare(std::string_view ours, std::string_view theirs) const;

  const World* world_;
  const Ranks* pipeline_;
  int peer_;
  std::vector<Header> headers_;
  std::vector<Posted> posted_;
  size_t completed_ = 0;
  std::shared_ptr<Arena> arena_;
};

}  // namespace treadle
