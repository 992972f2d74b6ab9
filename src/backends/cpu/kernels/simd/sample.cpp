// Drawing tokens. Top-k and top-p find their cut by bisection on the logit, a fixed number of
// vector passes over the row, where sorting a flat distribution would take milliseconds.
#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/functions.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

// Sums are fp32 within a block and fp64 across blocks.
constexpr int64_t kBlock = 32 * kLanes;

// Numbers the floats in increasing order.
uint32_t rank_of(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

float float_of(uint32_t rank) {
  return std::bit_cast<float>(rank >> 31 != 0 ? rank & 0x7fffffff : ~rank);
}

// Tokens with a weight each, which is zero once a token has been cut.
class Candidates {
 public:
  // Each starts with a weight of one.
  Candidates(const float* logits, int64_t width, Scratch& scratch)
      : logits_(logits), weights_(scratch.reserve(width)), width_(width) {
    for_each_vector(0, width_,
                    [&](int64_t i, auto count) { store(weights_ + i, broadcast(1), count); });
  }

  void weigh_by_probability(float inverse_temperature, float lse) {
    for_each_vector(0, width_, [&](int64_t i, auto count) {
      const Vec probability = exp(load(logits_ + i, count) * inverse_temperature - lse);
      store(weights_ + i, load(weights_ + i, count) > 0 ? probability : Vec{}, count);
    });
  }

  double total() const { return weight_from(-kInfinity); }

  // Keeps the fewest likeliest tokens that weigh `needed` together, and at least one.
  void keep_likeliest(double needed) {
    // The tokens from `low` up weigh enough, and those from `high` up do not.
    uint32_t low = rank_of(-kInfinity), high = rank_of(max_of(logits_, width_)) + 1;
    while (high - low > 1) {
      const uint32_t middle = low + (high - low) / 2;
      (weight_from(float_of(middle)) >= needed ? low : high) = middle;
    }
    const float edge = float_of(low);
    double kept = weight_where(0, width_, [=](Vec logits) { return logits > edge; });
    bool has_enough = false;
    for (int64_t i = 0; i < width_; ++i) {
      if (logits_[i] < edge || (logits_[i] == edge && has_enough)) {
        weights_[i] = 0;
      } else if (logits_[i] == edge) {
        kept += weights_[i];
        has_enough = kept >= needed;
      }
    }
  }

  // Keeps those whose logit is at most `margin` below the largest.
  void keep_near_peak(float margin) {
    const float least = max_of(logits_, width_) - margin;
    for_each_vector(0, width_, [&](int64_t i, auto count) {
      store(weights_ + i, load(logits_ + i, count) >= least ? load(weights_ + i, count) : Vec{},
            count);
    });
  }

  // The first token at which the running weight exceeds `target`. If rounding leaves none, the
  // nearest that has weight.
  int64_t find(double target) const {
    int64_t block = 0;
    double before = 0, running = 0;
    for (int64_t begin = 0; begin < width_ && running <= target; begin += kBlock) {
      const double weight = weight_from(-kInfinity, begin, std::min(begin + kBlock, width_));
      if (weight > 0) {
        block = begin;
        before = running;
      }
      running += weight;
    }
    int64_t token = block;
    for (int64_t i = block; i < std::min(block + kBlock, width_) && before <= target; ++i) {
      if (weights_[i] > 0) token = i;
      before += weights_[i];
    }
    return token;
  }

 private:
  double weight_from(float least) const { return weight_from(least, 0, width_); }

  double weight_from(float least, int64_t begin, int64_t end) const {
    return weight_where(begin, end, [=](Vec logits) { return logits >= least; });
  }

  // The order of the sum is fixed, so it never falls when more tokens pass the test.
  template <class Test>
  double weight_where(int64_t begin, int64_t end, const Test& test) const {
    double total = 0;
    for (; begin < end; begin += kBlock) {
      Vec sum = {};
      for_each_vector(begin, std::min(begin + kBlock, end), [&](int64_t i, auto count) {
        sum += test(load(logits_ + i, count)) ? load(weights_ + i, count) : Vec{};
      });
      total += sum_of_lanes(sum);
    }
    return total;
  }

  const float* logits_;
  float* weights_;
  int64_t width_;
};

int64_t likeliest(const float* logits, int64_t width) {
  const float* const found = std::find(logits, logits + width, max_of(logits, width));
  return found == logits + width ? 0 : found - logits;
}

// Makes `draws` draws from one row.
void sample_row(const float* logits, int64_t width, float lse, const SamplingRule& rule,
                const double* uniforms, int64_t draws, int32_t* tokens) {
  if (rule.top_k == 1) {
    std::fill_n(tokens, draws, static_cast<int32_t>(likeliest(logits, width)));
    return;
  }
  thread_local Scratch scratch;
  Candidates candidates(logits, width, scratch);
  if (rule.top_k > 0 && rule.top_k < width) {
    candidates.keep_likeliest(static_cast<double>(rule.top_k));
  }
  candidates.weigh_by_probability(rule.inverse_temperature, lse);
  if (rule.top_p < 1) candidates.keep_likeliest(rule.top_p * candidates.total());
  if (rule.min_p > 0) candidates.keep_near_peak(-std::log(rule.min_p) / rule.inverse_temperature);
  const double total = candidates.total();
  for (int64_t i = 0; i < draws; ++i) {
    tokens[i] = static_cast<int32_t>(candidates.find(uniforms[i] * total));
  }
}

}  // namespace

void sample(const float* logits, int64_t width, const float* lse, const SamplingRule& rule,
            const int32_t* rows, const double* uniforms, int64_t draws, int32_t* tokens) {
  parallel_for(draws, 40 * draws * width / kLanes, [&](int64_t begin, int64_t end) {
    // A group's first tokens all come from its prompt's row.
    for (int64_t first = begin, last = begin; first < end; first = last) {
      const int64_t row = rows[first];
      while (last < end && rows[last] == row) ++last;
      sample_row(logits + row * width, width, lse[row], rule, uniforms + first, last - first,
                 tokens + first);
    }
  });
}

TREADLE_SET_END
