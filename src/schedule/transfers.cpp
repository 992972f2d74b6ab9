#include "schedule/transfers.h"

#include <algorithm>
#include <tuple>

#include "schedule/dependencies.h"

namespace treadle {
namespace {

int beats_of(const Pipeline& pipeline, Pass pass) {
  return pass == Pass::backward && !pipeline.splits_backward() ? 2 : 1;
}

// The beat on which each pass ends, if all take equally long and transfers are free.
PassTable<int> end_beats(const Pipeline& pipeline, const std::vector<Actions>& computes,
                         int micro_batches) {
  PassTable<int> ends(pipeline, micro_batches);
  std::vector<size_t> next(computes.size());
  std::vector<int> clocks(computes.size());
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t rank = 0; rank < computes.size(); ++rank) {
      for (; next[rank] < computes[rank].size(); ++next[rank]) {
        const Action& action = computes[rank][next[rank]];
        if (const auto source = source_stage(pipeline, action)) {
          const int ready = ends(action.pass, *source, action.micro_batch);
          if (ready == 0) break;
          clocks[rank] = std::max(clocks[rank], ready);
        }
        clocks[rank] += beats_of(pipeline, action.pass);
        ends[action] = clocks[rank];
        moved = true;
      }
    }
  }
  return ends;
}

struct Post {
  Action action;
  int beat;  // On which its data are ready.
  int slot;  // The number of this rank's computes that come before it.

  // Both ends compute the same key, and no other transfer has it. On one beat, activations go
  // before gradients.
  auto order() const {
    const bool from_lower_stage =
        (action.kind == ActionKind::send) == (action.pass == Pass::forward);
    const int boundary = action.stage - (from_lower_stage ? 0 : 1);
    return std::tuple(beat, action.pass, boundary);
  }
};

// One rank's transfers, in order. A receive has the slot that it would like.
std::vector<Post> posts_of(const Pipeline& pipeline, int rank, const Actions& computes,
                           PassTable<int>& ends) {
  std::vector<Post> posts;
  for (int i = 0; i < std::ssize(computes); ++i) {
    const auto& [kind, pass, stage, micro_batch, peer] = computes[i];
    const auto source = source_stage(pipeline, computes[i]);
    if (source && pipeline.rank_of(*source) != rank) {
      const int ready = ends(pass, *source, micro_batch);
      posts.push_back({{ActionKind::receive, pass, stage, micro_batch, pipeline.rank_of(*source)},
                       ready,
                       std::max(i - kReceiveLookahead, 0)});
    }
    const auto target = target_stage(pipeline, computes[i]);
    if (target && pipeline.rank_of(*target) != rank) {
      posts.push_back({{ActionKind::send, pass, stage, micro_batch, pipeline.rank_of(*target)},
                       ends[computes[i]],
                       i + 1});
    }
  }
  std::ranges::sort(posts, {}, &Post::order);
  return posts;
}

// Moves receives until slots rise. Sends already rise, and stay where they are.
void fit_to_order(std::vector<Post>& posts) {
  for (size_t i = posts.size(); i-- > 1;) {
    if (posts[i - 1].action.kind == ActionKind::receive)
      posts[i - 1].slot = std::min(posts[i - 1].slot, posts[i].slot);
  }
  for (size_t i = 1; i < posts.size(); ++i)
    posts[i].slot = std::max(posts[i].slot, posts[i - 1].slot);
}

}  // namespace

std::vector<Actions> add_transfers(const Pipeline& pipeline, const std::vector<Actions>& computes,
                                   int micro_batches) {
  PassTable<int> ends = end_beats(pipeline, computes, micro_batches);
  std::vector<Actions> lists(computes.size());
  for (int rank = 0; rank < pipeline.ranks(); ++rank) {
    std::vector<Post> posts = posts_of(pipeline, rank, computes[rank], ends);
    fit_to_order(posts);

    Actions& list = lists[rank];
    list.reserve(computes[rank].size() + posts.size());
    auto compute = computes[rank].begin();
    for (const Post& post : posts) {
      while (compute - computes[rank].begin() < post.slot) list.push_back(*compute++);
      list.push_back(post.action);
    }
    list.insert(list.end(), compute, computes[rank].end());
  }
  return lists;
}

}  // namespace treadle
