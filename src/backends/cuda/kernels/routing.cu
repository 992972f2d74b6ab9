// From a router's logits to experts and their weights, with a warp for each token.
#include "backends/cuda/kernels/ranking.cuh"
#include "backends/cuda/kernels/set.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr int kBlockTokens = 4;

DEVICE int64_t own_token() { return int64_t{blockIdx.x} * kBlockTokens + warp_index(); }

class TokenScores {
 public:
  DEVICE TokenScores(const Router& a, int64_t token)
      : logits_(a.logits + token * a.experts), is_sigmoid_(a.sigmoid) {
    if (is_sigmoid_) return;
    for (int e = lane_index(); e < a.experts; e += kWarp) peak_ = fmaxf(peak_, logit(e));
    peak_ = warp_reduce(peak_, Max());
    for (int e = lane_index(); e < a.experts; e += kWarp) sum_ += expf(logit(e) - peak_);
    sum_ = warp_reduce(sum_, Sum());
  }

  DEVICE float operator()(int expert) const {
    return is_sigmoid_ ? 1 / (1 + expf(-logit(expert))) : expf(logit(expert) - peak_) / sum_;
  }

 private:
  DEVICE float logit(int expert) const { return load_one(logits_ + expert); }

  In logits_;
  bool is_sigmoid_;
  float peak_ = kLowest, sum_ = 0;
};

// The rank of the k-th best, by k rounds in which the warp finds the next.
DEVICE uint64_t kth_of_few(const float* values, int count, const Ranking& ranking, int k) {
  uint64_t last = 0;  // Below any rank.
  for (int round = 0; round < k; ++round) {
    uint64_t next = ~uint64_t{0};
    for (int i = lane_index(); i < count; i += kWarp) {
      const uint64_t rank = ranking.rank(values[i], i);
      if (rank > last) next = lesser(next, rank);
    }
    last = warp_reduce(next, Min());
  }
  return last;
}

DEVICE void bar_weak_groups(float* merit, int experts, float* group_merit, int groups, int top) {
  const int size = experts / groups;
  __syncwarp();
  for (int group = lane_index(); group < groups; group += kWarp) {
    float best = -kInfinity, second = -kInfinity;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = fmaxf(second, fminf(best, merit[e]));
      best = fmaxf(best, merit[e]);
    }
    group_merit[group] = best + second;
  }
  __syncwarp();
  const Ranking ranking(groups, false);
  const uint64_t last = kth_of_few(group_merit, groups, ranking, top);
  for (int e = lane_index(); e < experts; e += kWarp) {
    if (ranking.rank(group_merit[e / size], e / size) > last) merit[e] = -kInfinity;
  }
}

__global__ void select_experts_kernel(Router a, In bias, int groups, int top_groups,
                                      int32_t* chosen) {
  const int64_t token = own_token();
  if (token >= a.tokens) return;
  float* const merit = shared_memory<float>() + int64_t{warp_index()} * (a.experts + groups);
  const TokenScores score(a, token);
  for (int e = lane_index(); e < a.experts; e += kWarp) {
    merit[e] = fmaxf(score(e) + (bias.data ? load_one(bias + e) : 0), -kInfinity);
  }
  if (groups > 1) bar_weak_groups(merit, a.experts, merit + a.experts, groups, top_groups);

  const Ranking ranking(a.experts, false);
  const uint64_t last = kth_of_few(merit, a.experts, ranking, a.k);
  for (int first = 0, next = 0; first < a.experts; first += kWarp) {
    const int e = first + lane_index();
    const bool is_chosen = e < a.experts && ranking.rank(merit[e], e) <= last;
    const int place = take_place(is_chosen, next);
    if (is_chosen) chosen[token * a.k + place] = e;
  }
}

__global__ void expert_weights_kernel(Router a, const int32_t* chosen, bool normalized, float scale,
                                      Out weights) {
  constexpr float kSumFloor = 1e-20F;
  const int64_t token = own_token(), start = token * a.k;
  if (token >= a.tokens) return;
  const TokenScores score(a, token);
  float sum = 0;
  for (int i = lane_index(); i < a.k; i += kWarp) sum += score(chosen[start + i]);
  sum = normalized ? warp_reduce(sum, Sum()) + kSumFloor : 1;
  for (int i = lane_index(); i < a.k; i += kWarp) {
    store_one(weights + (start + i), score(chosen[start + i]) / sum * scale);
  }
}

}  // namespace

bool select_experts(Queue& queue, const Router& a, In bias, int groups, int top_groups,
                    int32_t* chosen) {
  const int64_t bytes = int64_t{sizeof(float)} * kBlockTokens * (a.experts + groups);
  if (bytes > queue.limits.shared_bytes) return false;
  launch(queue, {ceil_div(a.tokens, kBlockTokens), 1, kBlockTokens * kWarp, bytes},
         select_experts_kernel, a, bias, groups, top_groups, chosen);
  return true;
}

void expert_weights(Queue& queue, const Router& a, const int32_t* chosen, bool normalized,
                    float scale, Out weights) {
  launch(queue, {ceil_div(a.tokens, kBlockTokens), 1, kBlockTokens * kWarp}, expert_weights_kernel,
         a, chosen, normalized, scale, weights);
}

}  // namespace treadle::cuda::TREADLE_TARGET
