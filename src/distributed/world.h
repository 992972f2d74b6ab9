// One rank's connections to the others, on torch.distributed's process groups.
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>

#include "backends/device.h"
#include "graph/mesh.h"

namespace treadle {

// A peer has gone, has not answered in time, or disagrees about what is sent.
class CommunicationError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit CommunicationError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(format_message(format.get(), fmt::make_format_args(args...))) {}
};

// A collective or transfer that is under way. It keeps its tensors alive.
class Transfer {
 public:
  // Throws CommunicationError, which begins with `what`, at the group's timeout at the latest.
  // Of tensors on a GPU it returns at once, and makes the current stream wait for NCCL's.
  void wait(std::string_view what);
  // The same, with a text that is made only if it is needed.
  void wait_or_name(c10::function_ref<std::string()> what);

 private:
  friend class World;
  struct State;
  std::shared_ptr<State> state_;
};

enum class Reducer { sum, max };

// Tensors are contiguous. Every member of a group makes the same calls on it, in the same order.
// Tensors on the host go over a group's Gloo backend, and those on a GPU over its NCCL backend.
class World {
 public:
  // One process, with no group.
  World() = default;
  // `names` are those under which c10d has registered the groups that hold this rank.
  World(int rank, const std::map<Ranks, std::string>& names);

  int rank() const { return rank_; }
  bool has(const Ranks& ranks) const { return groups_.contains(ranks); }

  // In place.
  Transfer all_reduce(const Ranks& ranks, const Tensor& x, Reducer reducer = Reducer::sum) const;
  // In place, from the first member.
  Transfer broadcast(const Ranks& ranks, const Tensor& x) const;
  Transfer all_gather(const Ranks& ranks, const Tensor& out, const Tensor& x) const;
  // `x` is a run for each member, which gets the sum of those in `out`.
  Transfer reduce_scatter(const Ranks& ranks, const Tensor& out, const Tensor& x) const;
  // The counts are in bytes, by member. Without them the runs are equal.
  Transfer all_to_all(const Ranks& ranks, const Tensor& out, const Tensor& x,
                      std::vector<int64_t> received = {}, std::vector<int64_t> sent = {}) const;
  // Transfers between two ranks meet in the order in which they are posted. Both ends must know the
  // size: Gloo accepts a short message silently.
  Transfer send(const Ranks& ranks, int peer, const Tensor& x) const;
  Transfer receive(const Ranks& ranks, int peer, const Tensor& out) const;
  // NCCL holds the host at the first transfer each way between two ranks, until the peer has come
  // to it too. This does those, once. Each rank must take its peers in ascending order.
  void introduce(const Ranks& ranks, int peer, Device device) const;

 private:
  struct Group;
  template <typename Post>
  Transfer post(const Ranks& ranks, std::vector<Tensor> kept, Post call) const;

  int rank_ = 0;
  std::map<Ranks, std::shared_ptr<Group>> groups_;
};

// torch's watchdog throws from a thread of its own when NCCL fails or times out, which aborts the
// process. From now on that ends it as other failures of a run do: with a message and status 1. It
// cannot go on, since the GPU would compute with data that never came.
void exit_on_nccl_errors();

// The same memory, flat, as bytes.
Tensor as_bytes(const Tensor& x);

}  // namespace treadle
