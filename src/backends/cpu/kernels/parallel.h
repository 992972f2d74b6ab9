// How the kernels share work among threads.
//
// A cost is a rough count of vector instructions. It only decides whether waking the other threads
// pays. On x86 every body runs with denormals flushed to zero, whichever thread runs it: they would
// cost a hundred cycles each, and softmax gradients are full of them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace treadle::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Where part `index` begins when `count` items are cut into `parts` even parts.
constexpr int64_t part_begin(int64_t count, int64_t parts, int64_t index) {
  return count * index / parts;
}

// One for a small cost or inside a parallel region, and otherwise all of OpenMP's threads.
int64_t threads_for(int64_t cost);

// The untyped form of parallel_tasks.
void run_tasks(int64_t count, int64_t cost, void (*run)(const void*, int64_t), const void* body);

// Calls body(i) for each i in [0, count); threads take them in order as they fall idle. If bodies
// throw, one of the exceptions reaches the caller.
template <class Body>
void parallel_tasks(int64_t count, int64_t cost, const Body& body) {
  const auto run = [](const void* erased, int64_t i) { (*static_cast<const Body*>(erased))(i); };
  run_tasks(count, cost, run, &body);
}

// Calls body(begin, end) on one even part of [0, count) for each thread.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  const int64_t parts = std::min(count, threads_for(cost));
  parallel_tasks(parts, cost, [&](int64_t i) {
    body(part_begin(count, parts, i), part_begin(count, parts, i + 1));
  });
}

struct Span {
  int64_t begin = 0;
  int64_t length = 0;

  int64_t end() const { return begin + length; }
};

// Items [0, count), fewer than 2^32, in an even part for each thread. A thread takes its own in
// order, and then steals the later half of the most that another has left.
class WorkStealer {
 public:
  WorkStealer(int64_t count, int64_t threads);

  // From 1 to `most` items, or none at the end.
  Span take(int64_t thread, int64_t most);

 private:
  struct alignas(64) Part {
    std::atomic<uint64_t> bounds;  // Its beginning in the low half, and its end in the high one.
  };

  bool steal_for(Part& thief);

  std::vector<Part> parts_;
};

// Calls body(take) on each thread, where take(most) is WorkStealer's. For work that is fastest in
// order, on cores that differ in speed.
template <class Body>
void parallel_stealing(int64_t count, int64_t cost, const Body& body) {
  const int64_t threads = std::min(count, threads_for(cost));
  WorkStealer items(count, threads);
  parallel_tasks(threads, cost, [&](int64_t thread) {
    body([&](int64_t most) { return items.take(thread, most); });
  });
}

// Covers [0, blocks) x [0, items) with calls to body(block, begin, end). Entering a block is taken
// to be dear, so few blocks are cut.
template <class Body>
void parallel_blocks(int64_t blocks, int64_t items, int64_t cost, const Body& body) {
  const int64_t threads = threads_for(cost), total = blocks * items;
  const int64_t parts = std::min(total, threads * std::max<int64_t>(blocks / threads, 1));
  parallel_tasks(parts, cost, [&](int64_t i) {
    const int64_t begin = part_begin(total, parts, i), end = part_begin(total, parts, i + 1);
    for (int64_t block = begin / items; block * items < end; ++block) {
      const int64_t first = block * items;
      body(block, std::max<int64_t>(begin - first, 0), std::min(end - first, items));
    }
  });
}

}  // namespace treadle::cpu
