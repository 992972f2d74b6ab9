#include "cuda/emulation/grid.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "cuda/emulation/fiber.h"

namespace treadle::cuda::host {

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum class State { ready, waits_for_warp, waits_for_block, done };

void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  State state = State::done;
  WarpOperation operation = nullptr;
  void* record = nullptr;
  std::vector<std::pair<void*, Words<4>>> copies;
};

struct Machine {
  std::mutex mutex;
  std::minstd_rand random;
  int64_t grids = 0;
  std::vector<std::unique_ptr<Thread>> threads;
  Thread* running = nullptr;
  void (*kernel)(const void*) = nullptr;
  const void* argument = nullptr;
  void* shared = nullptr;
  const char* fault = nullptr;
} machine;

void pause_as(State state) {
  machine.running->state = state;
  machine.running->fiber.pause();
}

void thread_main() {
  for (;;) {
    machine.kernel(machine.argument);
    if (!machine.running->copies.empty()) fault("a thread ended before its copies did");
    pause_as(State::done);
  }
}

[[noreturn]] void give_up(const char* what) {
  machine.threads.clear();  // They are in the middle of the kernel.
  machine.fault = nullptr;
  throw std::runtime_error(what);
}

std::vector<unsigned> shuffled(int64_t count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, machine.random);
  return order;
}

// Until each lane has ended or waits for the block.
void run_warp(unsigned first, std::span<const unsigned> lanes) {
  const std::span<const std::unique_ptr<Thread>> warp(&machine.threads[first], kWarp);
  for (;;) {
    const unsigned twist = machine.random() % kWarp;
    for (const unsigned lane : lanes) {
      Thread& thread = *warp[lane ^ twist];
      if (thread.state == State::done) continue;
      threadIdx.x = first + (lane ^ twist);
      machine.running = &thread;
      thread.fiber.resume();
      if (machine.fault) give_up(machine.fault);
    }
    std::array<void*, kWarp> records{};
    int waiting = 0, agreeing = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (warp[lane]->state != State::waits_for_warp) continue;
      records[lane] = warp[lane]->record;
      ++waiting;
      agreeing += warp[lane]->operation == warp[0]->operation ? 1 : 0;
    }
    if (waiting == 0) return;
    if (agreeing < kWarp) give_up("not all lanes take part in a warp's operation");
    warp[0]->operation(records.data());
  }
}

void run_block(int threads) {
  const std::span<const std::unique_ptr<Thread>> block(machine.threads.data(), threads);
  for (const auto& thread : block) thread->state = State::ready;
  const std::vector<unsigned> lanes = shuffled(kWarp);
  for (;;) {
    for (const unsigned warp : shuffled(threads / kWarp)) run_warp(warp * kWarp, lanes);
    const auto done =
        std::ranges::count_if(block, [](const auto& t) { return t->state == State::done; });
    if (done == threads) return;
    if (done > 0) give_up("not all threads reach a barrier");
  }
}

}  // namespace

void seed_schedule(uint32_t seed) { machine.random.seed(seed); }
int64_t grids_run() { return machine.grids; }

void run_grid(const Grid& grid, const Limits& limits, void (*thread)(const void*),
              const void* argument) {
  const std::scoped_lock lock(machine.mutex);
  if (grid.x < 0 || grid.x > INT32_MAX || grid.y < 0 || grid.y > UINT16_MAX || grid.threads < 1 ||
      grid.threads > 1024 || grid.threads % kWarp != 0 || grid.shared_bytes > limits.shared_bytes) {
    give_up("the launch exceeds a GPU's limits");
  }
  while (std::ssize(machine.threads) < grid.threads) {
    machine.threads.push_back(std::make_unique<Thread>());
  }
  std::vector<unsigned char> shared(grid.shared_bytes);  // Exact, for AddressSanitizer's sake.
  ++machine.grids;
  machine.shared = shared.data();
  machine.kernel = thread;
  machine.argument = argument;
  gridDim = {static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y)};
  blockDim = {static_cast<unsigned>(grid.threads), 1};
  for (const unsigned block : shuffled(grid.x * grid.y)) {
    blockIdx = {block % gridDim.x, block / gridDim.x};
    std::ranges::fill(shared, 0xff);
    run_block(grid.threads);
  }
}

void* block_memory() { return machine.shared; }

void fault(const char* what) {
  machine.fault = what;
  pause_as(State::done);
}

void wait_for_block() { pause_as(State::waits_for_block); }

void wait_for_warp(WarpOperation operation, void* record) {
  machine.running->operation = operation;
  machine.running->record = record;
  pause_as(State::waits_for_warp);
}

void defer_write(void* target, const Words<4>& words) {
  machine.running->copies.emplace_back(target, words);
}

void wait_for_copies() {
  for (const auto& [target, words] : machine.running->copies) {
    std::memcpy(target, &words, sizeof(words));
  }
  machine.running->copies.clear();
}

}  // namespace treadle::cuda::host
