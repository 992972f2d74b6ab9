// The only file that includes c10d.

#include "distributed/world.h"

#include <algorithm>
#include <iostream>
#include <set>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace treadle {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

constexpr int kTag = 0;  // NCCL has none.
constexpr int kGatherTag = 1;

// Newer versions of torch deprecate the names that older ones have.
template <typename Group>
Work gather_into(Group& group, Tensor out, Tensor x) {
  if constexpr (requires { group.all_gather_single(out, x); }) {
    return group.all_gather_single(out, x);
  } else {
    return group._allgather_base(out, x);
  }
}

template <typename Group>
Work exchange_into(Group& group, Tensor out, Tensor x, std::vector<int64_t>& received,
                   std::vector<int64_t>& sent) {
  if constexpr (requires { group.all_to_all_single(out, x, received, sent); }) {
    return group.all_to_all_single(out, x, received, sent);
  } else {
    return group.alltoall_base(out, x, received, sent);
  }
}

template <typename Group>
Work scatter_into(Group& group, Tensor out, Tensor x) {
  if constexpr (requires { group.reduce_scatter_single(out, x); }) {
    return group.reduce_scatter_single(out, x);
  } else {
    return group._reduce_scatter_base(out, x);
  }
}

int place_in(const Ranks& ranks, int rank) {
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

// Gloo's own all-gather goes through a new buffer, whose page faults cost more than the transfer.
std::vector<Work> gather_by_transfers(c10d::ProcessGroup& group, const Tensor& out,
                                      const Tensor& x) {
  const int members = group.getSize(), own = group.getRank();
  const Tensor rows = out.view({members, x.numel()});
  std::vector<Work> works;
  for (int distance = 1; distance < members; ++distance) {
    const int from = (own + members - distance) % members;
    std::vector<Tensor> received = {rows[from]}, sent = {x};
    works.push_back(group.recv(received, from, kGatherTag));
    works.push_back(group.send(sent, (own + distance) % members, kGatherTag));
  }
  rows[own].copy_(x);
  return works;
}

std::string listed(const Ranks& ranks) {
  std::string text;
  for (int rank : ranks) text += (text.empty() ? "" : ", ") + std::to_string(rank);
  return text;
}

}  // namespace

struct World::Group {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  std::set<int> introduced;
};

// The works go first, then their tensors, and their group last.
struct Transfer::State {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  std::vector<Tensor> kept;
  std::vector<Work> works;
};

void Transfer::wait(std::string_view what) {
  wait_or_name([&] { return std::string(what); });
}

void Transfer::wait_or_name(c10::function_ref<std::string()> what) {
  const std::shared_ptr<State> state = std::exchange(state_, nullptr);
  if (!state) return;
  try {
    for (const Work& work : state->works) work->wait();
  } catch (const std::exception& error) {
    throw CommunicationError("{} failed: {}", what(), first_line(error));
  }
}

World::World(int rank, const std::map<Ranks, std::string>& names) : rank_(rank) {
  for (const auto& [ranks, name] : names) {
    Group found;
    try {
      found.group = c10d::resolve_process_group(name);
    } catch (const c10::Error&) {
      throw InputError("torch.distributed has no process group named {}", name);
    }
    if (found.group->getSize() != std::ssize(ranks) ||
        found.group->getRank() != place_in(ranks, rank)) {
      throw InputError("the process group {} is not rank {}'s view of the ranks {}", name, rank,
                       listed(ranks));
    }
    groups_[ranks] = std::make_shared<Group>(std::move(found));
  }
}

template <typename Post>
Transfer World::post(const Ranks& ranks, std::vector<Tensor> kept, Post call) const {
  const auto found = groups_.find(ranks);
  if (found == groups_.end())
    throw GraphError("no process group joins the ranks {}", listed(ranks));
  Transfer transfer;
  transfer.state_ =
      std::make_shared<Transfer::State>(found->second->group, std::move(kept), std::vector<Work>());
  try {
    transfer.state_->works = {call(*transfer.state_->group, transfer.state_->kept)};
  } catch (const std::exception& error) {
    throw CommunicationError("cannot reach the ranks {}: {}", listed(ranks), first_line(error));
  }
  return transfer;
}

Transfer World::all_reduce(const Ranks& ranks, const Tensor& x, Reducer reducer) const {
  if (x.numel() == 0) return {};
  c10d::AllreduceOptions options;
  options.reduceOp = reducer == Reducer::sum ? c10d::ReduceOp::SUM : c10d::ReduceOp::MAX;
  return post(ranks, {x}, [&](auto& group, auto& kept) { return group.allreduce(kept, options); });
}

Transfer World::broadcast(const Ranks& ranks, const Tensor& x) const {
  if (x.numel() == 0) return {};
  return post(ranks, {as_bytes(x)}, [](auto& group, auto& kept) { return group.broadcast(kept); });
}

Transfer World::all_gather(const Ranks& ranks, const Tensor& out, const Tensor& x) const {
  if (x.numel() == 0) return {};
  return post(ranks, {as_bytes(out), as_bytes(x)}, [&](auto& group, auto& kept) {
    return x.is_cpu() ? gather_by_transfers(group, kept[0], kept[1])
                      : std::vector{gather_into(group, kept[0], kept[1])};
  });
}

Transfer World::reduce_scatter(const Ranks& ranks, const Tensor& out, const Tensor& x) const {
  if (x.numel() == 0) return {};
  return post(ranks, {out.flatten(), x.flatten()},
              [](auto& group, auto& kept) { return scatter_into(group, kept[0], kept[1]); });
}

Transfer World::all_to_all(const Ranks& ranks, const Tensor& out, const Tensor& x,
                           std::vector<int64_t> received, std::vector<int64_t> sent) const {
  if (sent.empty() && x.numel() == 0) return {};
  return post(ranks, {as_bytes(out), as_bytes(x)}, [&](auto& group, auto& kept) {
    return exchange_into(group, kept[0], kept[1], received, sent);
  });
}

Transfer World::send(const Ranks& ranks, int peer, const Tensor& x) const {
  if (x.numel() == 0) return {};
  return post(ranks, {as_bytes(x)}, [&](auto& group, auto& kept) {
    return group.send(kept, place_in(ranks, peer), kTag);
  });
}

Transfer World::receive(const Ranks& ranks, int peer, const Tensor& out) const {
  if (out.numel() == 0) return {};
  return post(ranks, {as_bytes(out)}, [&](auto& group, auto& kept) {
    return group.recv(kept, place_in(ranks, peer), kTag);
  });
}

void World::introduce(const Ranks& ranks, int peer, Device device) const {
  if (device.is_cpu() || !groups_.at(ranks)->introduced.insert(peer).second) return;
  const Tensor token = at::zeros({1}, at::device(device).dtype(at::kByte));
  for (bool sends : {rank_<peer, rank_> peer}) {
    (sends ? send(ranks, peer, token) : receive(ranks, peer, token))
        .wait(fmt::format("connecting to rank {}", peer));
  }
}

void exit_on_nccl_errors() {
  static const std::terminate_handler otherwise = std::set_terminate([] {
    try {
      if (const std::exception_ptr thrown = std::current_exception())
        std::rethrow_exception(thrown);
    } catch (const c10::DistBackendError& error) {
      std::cerr
          << "treadle: error: a transfer between GPUs failed or outlasted parallel.timeout: " +
                 first_line(error) + "\n";
      std::_Exit(1);
    } catch (...) {
      otherwise();
    }
    otherwise();
  });
}

Tensor as_bytes(const Tensor& x) {
  return x.numel() == 0 ? x.new_empty({0}, at::kByte)
                        : x.as_strided({x.numel()}, {1}).view(at::kByte);
}

}  // namespace treadle
